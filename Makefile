# Each target does all of its own set-up, into .venv. ARGS goes to the command that it runs.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
ENGINE := $(CURDIR)/build/vllm-engine
OWN_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

LIBRARY := CMakeLists.txt pyproject.toml $(shell find bindings cmake include src -type f)
CPP := $(shell find bindings examples include src tests -name '*.[ch]pp' -o -name '*.cu*' -o -name '*.h')

.PHONY: demo test bench doctor gpu lint format install vllm-classes test-vllm bench-vllm

demo bench doctor: install
	"$(BIN)/latenta" $@ $(ARGS)

test: install
	"$(BIN)/pytest" $(ARGS)

# On a machine with an NVIDIA GPU, in the environment at hand, which has a CUDA build of PyTorch.
gpu:
	PATH="$(OWN_PATH)" PYTHON="$(PYTHON)" tools/gpu.sh $(ARGS)

# With these, `make test` also runs the plugin in vLLM's real layers.
vllm-classes: build/vllm-classes/stamp

# These two run the whole engine, from a third party's build, in an environment of its own.
test-vllm: $(ENGINE)/latenta.stamp
	PATH="$(ENGINE)/bin:$(PATH)" PYTHONPATH=tests/vllm pytest tests/vllm $(ARGS)

bench-vllm: $(ENGINE)/latenta.stamp
	PATH="$(ENGINE)/bin:$(PATH)" python tools/bench_vllm.py

lint: install
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	@"$(BIN)/clang-format" --dry-run --Werror $(CPP)
	"$(BIN)/python" tools/tidy.py

format: .venv/requirements.stamp
	"$(BIN)/ruff" check --select I --fix --quiet
	"$(BIN)/ruff" format
	@"$(BIN)/clang-format" -i $(CPP)

install: .venv/latenta.stamp

.venv/requirements.stamp: requirements-dev.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install --disable-pip-version-check $(if $(CI),--no-compile) -r $<
	touch $@

.venv/latenta.stamp: .venv/requirements.stamp $(LIBRARY)
	"$(BIN)/pip" install --disable-pip-version-check --no-build-isolation --no-deps \
		-Cbuild-dir=build/python -Cinstall.strip=false \
		-Ccmake.define.LATENTA_WERROR=$(if $(CI),ON,OFF) \
		--editable .
	touch $@

build/vllm-classes/stamp: tools/install_vllm.sh | .venv/requirements.stamp
	$< classes $(@D)
	touch $@

$(ENGINE)/stamp: tools/install_vllm.sh | .venv/requirements.stamp
	$< engine "$(@D)"
	touch "$@"

$(ENGINE)/latenta.stamp: $(ENGINE)/stamp $(LIBRARY)
	PATH="$(ENGINE)/bin:$(PATH)" LATENTA_CUDA=OFF pip install --disable-pip-version-check \
		--no-build-isolation --no-deps -Cbuild-dir="$(ENGINE)/build" --editable .
	touch "$@"
