"""Valid arguments for the calls that Ascend's libraries have."""

import torch

from latenta.integrations.ascend import to_nz

D, Q, H, C, R, N = 200, 128, 3, 96, 32, 32
COMPRESSED_MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


def preprocess_call(random, quant_mode, cache_mode, tokens=20, pages=None, hidden=D):
    """By name and in order; and the two matrices that are packed in them."""
    dtype, normal, has_codes = random.dtype, random.normal, cache_mode == "int8_nzcache"
    shapes, pages = [(C + R + Q, hidden), (H * (N + R), Q)], pages or tokens // 16 + 1
    matrices = [normal(*shape, std=shape[1] ** -0.5) for shape in shapes]
    if quant_mode != "no_quant":
        matrices = [(x * 400).clamp(-127, 127).to(torch.int8) for x in matrices]
    step = 1 / 40 if quant_mode == "per_tensor_quant_asymm" else 1
    descales = [normal(rows, std=0.1, mean=1).float() / 400 * step for rows, _ in shapes]
    if dtype == torch.float16:
        descales = [x.view(torch.int32).long() | 1 << 46 for x in descales]
    slots = random.permutation(tokens).int() - 1

    def cache(width, stored):
        run = 32 // stored.itemsize
        return torch.zeros(
            (pages, width // run, 16, run) if "nz" in str(cache_mode) else (pages, 16, width),
            dtype=stored,
        )

    first = C + R * (cache_mode == "kvcache"), torch.int8 if has_codes else dtype
    caches = cache(*first), cache(R, dtype)
    given = {
        "hiddenState": normal(tokens, hidden),
        "wdqkv": to_nz(matrices[0]),
        "descale0": descales[0],
    }
    given |= {"gamma1": normal(Q, std=0.2, mean=1), "beta1": normal(Q, std=0.3)}
    given |= {
        "wuq": to_nz(matrices[1]),
        "descale1": descales[1],
        "gamma2": normal(C, std=0.2, mean=1),
    }
    given |= {"cos": normal(tokens, R), "sin": normal(tokens, R), "wuk": normal(H, N, C, std=0.15)}
    given |= {"kv_cache": caches[0], "kv_cache_rope": caches[1], "slotmapping": slots}
    for i, (rows, _) in enumerate(shapes):
        given[f"quant_scale{i}"] = torch.tensor([0.025], dtype=dtype)
        given[f"quant_offset{i}"] = torch.tensor([3 - 5 * i], dtype=torch.int8)
        given[f"bias{i}"] = normal(rows, std=300).int()
    given |= {
        "ctkv_scale": torch.tensor([0.03], dtype=dtype),
        "q_nope_scale": normal(H, std=2, mean=30),
    }
    given |= {"cache_mode": cache_mode, "quant_mode": quant_mode, "enable_inner_out": True}
    given |= {
        "q_out0": torch.zeros(tokens, H, first[0], dtype=first[1]),
        "kv_cache_out0": caches[0],
    }
    given |= {"q_out1": torch.zeros(tokens, H, R, dtype=dtype), "kv_cache_out1": caches[1]}
    return given | {"inner_out": torch.zeros(tokens, Q, dtype=dtype)}, matrices
