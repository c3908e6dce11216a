"""One DeepSeek-V2-Lite layer over a cache that is spread over all ranks.

torchrun --standalone --nproc-per-node 4 examples/context_parallel.py --decode-ranks 2
"""

import argparse
import os
import time

import torch
import torch.distributed as dist

import latenta
from latenta.context_parallel import Grid, GridAllocator
from latenta.synthetic import V2_LITE, Random

PAGE = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=2048, help="tokens in the long prompt")
    parser.add_argument("--decode-ranks", type=int, default=1, help="ranks that split the heads")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    device = options.device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    grid = Grid(decode_ranks=options.decode_ranks)
    random = Random(device=device)  # Seeded, so all ranks get the same weights and inputs
    weights = random.weights(V2_LITE)
    cos_sin = latenta.rope_table(options.prompt + 200, V2_LITE.rope, device=device)
    all_pages = options.prompt // PAGE + 8
    own_pages = options.prompt // PAGE // dist.get_world_size() + 8

    layer = latenta.MLAAttention(grid.share(weights))
    cache = latenta.LatentCache.allocate(own_pages, PAGE, device=device)
    pages = GridAllocator(grid, own_pages, PAGE, device=device)

    # Rank 0 repeats everything alone, to compare.
    whole_layer = latenta.MLAAttention(weights)
    whole_cache = latenta.LatentCache.allocate(all_pages, PAGE, device=device)
    whole_pages = latenta.PageAllocator(all_pages, PAGE, device=device)

    for step in ({"a": options.prompt}, {"a": 1, "b": 150}, {"a": 1, "b": 4}):
        hidden = random.normal(sum(step.values()), V2_LITE.hidden)
        start = time.perf_counter()
        batch = pages.extend(step)
        rows = batch.local(hidden)
        rows = layer(rows, cos_sin, cache, batch)  # A model runs all of its layers here.
        out = batch.restore(rows).cpu()
        seconds = time.perf_counter() - start
        if dist.get_rank() == 0:
            alone = whole_layer(hidden, cos_sin, whole_cache, whole_pages.extend(step)).cpu()
            torch.testing.assert_close(out, alone, atol=0.03, rtol=0.02)
            print(f"{step} on {grid}: {seconds * 1e3:.0f} ms, and it agrees with one rank")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
