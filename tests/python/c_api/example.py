import re
import shlex
import shutil


def assert_agrees(output):
    assert int(re.search(r"agrees with plain loops; the pool ran (\d+) tasks", output)[1]) > 1


def check_example(root, run, missing, pkg_config_dir, folder):
    """Builds examples/c as strict C99, with the flags that pkg-config gives, and runs it."""
    if not shutil.which("pkg-config"):
        missing("pkg-config is not installed")
    flags = run("pkg-config", "--cflags", "--libs", "latenta", PKG_CONFIG_PATH=str(pkg_config_dir))
    strict = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wstrict-prototypes", "-Werror"
    sources, program = (root / "examples/c").glob("*.c"), folder / "paged_attention"
    run("cc", *strict, *sources, *shlex.split(flags), "-pthread", "-lm", "-o", program)
    assert_agrees(run(program))
