#pragma once

#include "latenta/attention.hpp"
