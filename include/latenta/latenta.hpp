// The whole C++ API.
#pragma once

#include "latenta/bmm_transpose.hpp"
#include "latenta/cache.hpp"
#include "latenta/context.hpp"
#include "latenta/cuda.hpp"
#include "latenta/error.hpp"
#include "latenta/index_scores.hpp"
#include "latenta/merge_states.hpp"
#include "latenta/mla_decode.hpp"
#include "latenta/mla_preprocess.hpp"
#include "latenta/mrope.hpp"
#include "latenta/project.hpp"
#include "latenta/runtime.hpp"
#include "latenta/sparse_mla.hpp"
#include "latenta/tensor.hpp"
#include "latenta/topk_indices.hpp"
#include "latenta/varlen_attention.hpp"
