"""Each fault gives a status, and a message that names the argument."""

import ctypes
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import latenta
from c_api.binding import ABI, FUNCTIONS, TYPES, CError, call, int64s, new, run, tensor
from calls import valid_call


def fails(status, text):
    return pytest.raises(CError, match=f"^ERROR_{status}: .*{re.escape(text)}")


def test_init_gives_the_defaults_of_cpp():
    args = new("mla_decode_args")
    assert args.causal
    assert math.isnan(args.scale)
    assert new("layer").weights.attention.kv_norm.eps == pytest.approx(1e-6)
    assert new("layer_run_args").hidden.stamp == 0


def segments(args, items, count):
    args.segments.items = (TYPES["latenta_segment"] * 1)(*items) if items else None
    if count is not None:
        args.segments.count = count


def changing(path, value):
    def change(args):
        *parents, last = path.split(".")
        for name in parents:
            args = getattr(args, name)
        setattr(args, last, value)

    return change


@pytest.mark.parametrize(
    ("change", "status", "text"),
    [
        (changing("stamp", 0), "VALUE", "args must be initialised by latenta_mla_decode_args_init"),
        (changing("stamp", ABI), "VERSION", "args must be initialised"),
        (changing("cache.stamp", 0), "VALUE", "args.cache must be initialised"),
        (changing("q_rope.stamp", 0), "VALUE", "args.q_rope must be made by latenta_dense"),
        (changing("q_rope.rank", 7), "VALUE", "args.q_rope.rank must be in [0, 6], got 7"),
        (changing("q_rope.rank", -1), "VALUE", "args.q_rope.rank must be in [0, 6], got -1"),
        (changing("q_rope.dtype", 256), "VALUE", "args.q_rope.dtype must be in"),
        (changing("cache.rope.device", -1), "VALUE", "args.cache.rope.device must be in"),
        (changing("q_rope.shape", (3, -2, 4)), "VALUE", "args.q_rope.shape[1] must not be neg"),
        (changing("q_rope.data", None), "VALUE", "q_rope must have data"),
        (changing("seq_lens.dtype", 0), "TYPE", "seq_lens must be int32 or int64"),
        (changing("seq_lens", TYPES["latenta_tensor"]()), "TYPE", "seq_lens must"),
        (changing("scale", math.nan), "VALUE", "scale must"),
        (changing("window", 0), "VALUE", "window must"),
        (changing("cache.parts.count", 5), "VALUE", "args.cache.parts.count must be in [0, 4]"),
        (lambda x: segments(x, [new("segment")], None), "VALUE", "segments.count must be set"),
        (lambda x: segments(x, [new("segment")], -1), "VALUE", "segments.count must not be neg"),
        (lambda x: segments(x, [], 1), "VALUE", "args.segments.items must not be null"),
        (lambda x: segments(x, [()], 1), "VALUE", "args.segments[0] must be initialised"),
        (lambda x: segments(x, [new("segment")], 2**50), "MEMORY", "out of memory"),
    ],
)
def test_a_bad_member_is_named_and_nothing_is_written(change, status, text):
    arguments = valid_call("mla_decode")
    before, args = arguments["out"].clone(), new("mla_decode_args", **arguments)
    change(args)
    with fails(status, text):
        call("mla_decode_workspace_size", args, new("context"), ctypes.c_size_t())
    with fails(status, text):
        call("mla_decode", args, new("context"))
    assert torch.equal(arguments["out"], before)


@pytest.mark.parametrize(
    ("context", "text"),
    [
        ({"stamp": 0}, "context must be initialised by latenta_context_init"),
        ({}, "context.workspace must hold"),
        ({"workspace_bytes": 1 << 20}, "context.workspace must not be null"),
        ({"threads": -1}, "context.threads must not be negative"),
        ({"executor": print}, "context.threads must be given"),
        ({"allocate": lambda user, size: None}, "context.allocate must return"),
    ],
)
def test_a_bad_context(context, text):
    arguments = valid_call("mla_decode")
    with fails("VALUE", text):
        call("mla_decode", new("mla_decode_args", **arguments), new("context", context))


@pytest.mark.parametrize(
    ("indices", "text"),
    [([0], "context.executor must run all 2 tasks"), ([1, 2], "must be in [0, 1], got 2")],
)
def test_an_executor_that_runs_other_tasks_than_it_was_given(indices, text):
    def execute(user, count, task, task_data):
        for index in indices:
            task(task_data, index)

    weight, packed = (tensor(torch.zeros(128, 4)) for _ in "ab")
    with fails("VALUE", text):
        call("pack_weight", weight, packed, new("context", threads=2, executor=execute))


def test_check_only_checks_and_runs_nothing():
    arguments = valid_call("mla_decode")
    before = arguments["out"].clone()
    run("mla_decode", {"check_only": True}, **arguments)
    assert torch.equal(arguments["out"], before)
    with fails("VALUE", "block_table"):
        run("mla_decode", {"check_only": True}, **arguments | {"seq_lens": torch.tensor([7])})


@pytest.mark.parametrize("name", [x for x in FUNCTIONS if x.endswith("_init")])
def test_init_for_another_header_writes_only_the_stamp(name):
    struct = FUNCTIONS[name].argtypes[0]._type_()
    ctypes.memset(ctypes.byref(struct), 0xAB, ctypes.sizeof(struct))
    with fails("VERSION", "compile the program against its latenta.h"):
        call(name, struct, ABI + 1)
    assert set(bytes(struct)[4:]) == {0xAB}
    if (op := name.removesuffix("_args_init")) != name:
        with fails("VERSION", "args must be initialised"):
            call(op, struct, new("context"))


def test_no_function_follows_a_null_pointer():
    for name, function in FUNCTIONS.items():
        if function.restype is TYPES["latenta_status"]:
            nulls = [x() for x in function.argtypes]
            with fails("VALUE", "must not be null"):
                call(name, *nulls)
    FUNCTIONS["error_flag_destroy"](None)
    with fails("VALUE", "args.layer must not be null"):
        run("layer_run")
    with fails("VALUE", "context must not be null"):
        call("slots_of", new("slots_of_args"), None)
    for rank, shape, text in ((9, int64s([1]), "rank"), (2, None, "shape[0]")):
        with fails("VALUE", f"args.scores.{text}"):
            run("topk_indices", scores=FUNCTIONS["dense"](None, 0, rank, shape))


def test_a_bad_plan():
    shape = new("layer_shape", latent_dim=128, nope_dim=32, value_dim=32)
    lengths, routes, count = int64s([40, 1]), (TYPES["latenta_route"] * 2)(), ctypes.c_int64(-7)
    for arguments, text in (
        ((lengths, lengths, -1, True, routes, 2), "sequences must not be negative"),
        ((lengths, None, 2, True, routes, 2), "new_tokens must not be null"),
        ((lengths, lengths, 2, True, None, 2), "routes must not be null"),
        ((lengths, lengths, 2, True, routes, 1), "capacity must be at least 2, got 1"),
    ):
        with fails("VALUE", text):
            call("plan", shape, *arguments, count)
    assert (count.value, routes[0].stamp) == (-7, 0)


def test_a_bad_enum():
    with fails("VALUE", "args.pairing must be in [0, 3], got 4"):
        run("mrope", **valid_call("mrope"), pairing=4)


def test_an_error_flag_needs_cuda():
    if latenta._native.cuda_architectures() and torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    flag = ctypes.c_void_p(1)
    with fails("DEVICE", "CUDA"):
        call("error_flag_create", 0, flag)
    assert flag.value is None


def test_each_thread_has_its_own_last_error():
    def fail_elsewhere():
        before = FUNCTIONS["last_error"]()
        FUNCTIONS["version"](None)
        return before

    with fails("VALUE", "got 'other'"):
        call("select_isa", b"other")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fail_elsewhere).result() == b""
    assert b"got 'other'" in FUNCTIONS["last_error"]()
