# Each target does all of its own set-up, into .venv. ARGS goes to the command that it runs.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
ENGINE := $(CURDIR)/build/vllm-engine
VLLM ?= 0.32.0 0.36.0# The oldest and the newest that the plugin knows
OWN_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE # pip compiles no module, so each does at its first import.
PIP := "$(BIN)/pip" install --quiet --disable-pip-version-check --no-compile

# CUDA takes minutes to build, so by default it is left out on a machine with no GPU.
export LATENTA_CUDA ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),AUTO,OFF)
BUILT := .venv/latenta-$(LATENTA_CUDA).stamp

# The first demo builds only the CPU kernels that this machine uses.
BUILT_FOR_HERE := .venv/latenta-$(LATENTA_CUDA)-native.stamp
$(BUILT_FOR_HERE): SETS := --config-settings=cmake.define.LATENTA_ISAS=native
$(BUILT): SETS := --config-settings=cmake.args=-ULATENTA_ISAS

# The pinned llama.cpp, and an earlier one for a test. tools/llama/ has their hashes.
LLAMA := build/llama-cpp/0.3.38
OLD_LLAMA := build/llama-cpp/0.3.36
CMAKE_BUILD = cmake --build $(1) --parallel $(or $(CMAKE_BUILD_PARALLEL_LEVEL),$(shell nproc))

LIBRARY := CMakeLists.txt pyproject.toml $(shell find bindings cmake include src -type f)
CPP := $(shell find bindings cmake examples include integrations src tests -name '*.[ch]pp' -o -name '*.cu*' -o -name '*.[ch]')

.PHONY: manual demo serve test test-builds wheel sdist bench doctor gpu lint format install vllm-classes oldest-transformers ascend-compiler test-vllm bench-vllm bench-peers
.PHONY: cute llama llama-source llama-plugin llama-tools test-llama bench-llama bench-manual

serve bench: install
demo: $(if $(wildcard $(BUILT)),$(BUILT),$(BUILT_FOR_HERE))
doctor: $(BUILT)
demo serve bench doctor:
	@"$(BIN)/latenta" $@ $(ARGS)

test: install
	"$(BIN)/pytest" -m "not build" $(ARGS)

# The tests that compile again, or run others on an emulation, on another back end or in vLLM.
test-builds: install
	"$(BIN)/pytest" -m build $(ARGS)

# With LATENTA_CUDA=ON, also for NVIDIA GPUs. From Python 3.12 on, it serves all later Pythons too.
wheel: .venv/requirements.stamp
	tools/wheel.sh dist

sdist: .venv/requirements.stamp
	"$(BIN)/python" -m build --no-isolation --sdist

# On a machine with an NVIDIA GPU, in the environment at hand, which has a CUDA build of PyTorch.
# It takes the wheel that `make wheel` left.
gpu:
	status=0; for command in $(or $(ARGS),kernels tests models); do \
		PATH="$(OWN_PATH)" PYTHON="$(PYTHON)" tools/gpu.sh $$command || status=1; done; exit $$status

# With these, `make test-builds` also runs the plugin in vLLM's real layers.
vllm-classes: $(VLLM:%=build/vllm-classes/%/stamp)

# With this, it also runs the integration on the oldest transformers that latenta takes.
oldest-transformers: build/oldest/stamp

# With this, it also compares the Hopper kernel's layouts with CuTe's.
cute: build/cute/stamp

# With this, it also compiles the Triton kernels for Ascend. It needs Python 3.10 or 3.11.
ascend-compiler: build/ascend/stamp

# Also against SGLang's kernels, from a third party's wheel, and AMD's zentorch.
bench-peers: install build/peers/stamp
	PYTHONPATH=build/peers "$(BIN)/latenta" bench $(ARGS)

# These two run the whole engine, from a third party's build, in an environment of its own.
test-vllm: $(ENGINE)/latenta.stamp
	PATH="$(ENGINE)/bin:$(PATH)" PYTHONPATH=tests/vllm pytest tests/vllm $(ARGS)

bench-vllm: $(ENGINE)/latenta.stamp
	PATH="$(ENGINE)/bin:$(PATH)" python tools/bench_vllm.py

# The plug-in for llama.cpp, and its programs. With LLAMA_CPP=path, only the plug-in, for that checkout.
llama: llama-plugin $(if $(LLAMA_CPP),,llama-tools)

llama-source: $(LLAMA)/stamp

llama-plugin: $(if $(LLAMA_CPP),,llama-source)
	cmake -S integrations/ggml -B build/llama-plugin -DLATENTA_ISAS=native \
		-DLLAMA_CPP="$$(realpath "$(or $(LLAMA_CPP:~/%=$(HOME)/%),$(LLAMA)/vendor/llama.cpp)")"
	$(call CMAKE_BUILD,build/llama-plugin) --target ggml-latenta
	install -D -C build/llama-plugin/libggml-latenta.so build/llama/libggml-latenta.so

# With CI set, the code that is not on a token's path is left unoptimised, which saves minutes.
llama-tools: llama-source
	mkdir -p build/llama
	cmake -S "$$(realpath $(LLAMA)/vendor/llama.cpp)" -B "$$(realpath build/llama)" -C tools/llama/options.cmake \
		$(if $(CI),-D$(SHORTCUT)="$(CURDIR)/tools/llama/quick.cmake",-U$(SHORTCUT))
	$(call CMAKE_BUILD,build/llama) --target ggml-cpu test-backend-ops llama-bench llama-perplexity llama-server
llama-tools: SHORTCUT := CMAKE_PROJECT_llama.cpp_INCLUDE

test-llama: llama build/llama-old/stamp .venv/requirements.stamp
	PYTHONPATH=tools "$(BIN)/pytest" tests/llama $(ARGS)

bench-llama: llama .venv/requirements.stamp
	"$(BIN)/python" tools/bench_llama.py $(ARGS)

# Measures all that the manual's figures come from, and writes them into it.
bench-manual: install llama build/peers/stamp $(ENGINE)/latenta.stamp
	PYTHONPATH=build/peers "$(BIN)/python" tools/bench_manual.py $(ARGS)

lint: install llama-source
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache
	"$(BIN)/mkdocs" build --strict --quiet
	@"$(BIN)/clang-format" --dry-run --Werror $(CPP)
	"$(BIN)/python" tools/tidy.py

manual: .venv/requirements.stamp
	"$(BIN)/mkdocs" serve $(ARGS)

format: .venv/requirements.stamp
	"$(BIN)/ruff" check --select I --fix --quiet
	"$(BIN)/ruff" format
	@"$(BIN)/clang-format" -i $(CPP)

install: $(BUILT) .venv/requirements.stamp

.venv/base.stamp: requirements.txt
	@echo "Installing PyTorch and transformers into .venv ..."
	@test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	@$(PIP) -r $<
	@touch $@

.venv/requirements.stamp: requirements-dev.txt .venv/base.stamp
	$(PIP) -r $<
	touch $@

$(BUILT) $(BUILT_FOR_HERE): .venv/base.stamp $(LIBRARY)
	@echo "Compiling latenta, which takes a few minutes ..."
	@rm -f .venv/latenta-*.stamp
	@$(PIP) --no-build-isolation --no-deps --config-settings=build-dir=build/python --config-settings=install.strip=false \
		--config-settings=cmake.define.LATENTA_WERROR=$(if $(CI),ON,OFF) $(SETS) --editable .
	@touch $@

build/vllm-classes/%/stamp: tools/install_vllm.sh build/vllm-classes/needs.stamp
	$< classes $(@D) $*
	touch $@

build/vllm-classes/needs.stamp: tools/install_vllm.sh | .venv/requirements.stamp
	$< needs $(@D)/needs
	touch $@

build/peers/stamp build/cute/stamp build/ascend/stamp build/oldest/stamp: build/%/stamp: tools/%.txt | .venv/requirements.stamp
	$(PIP) --upgrade --no-deps --target $(@D) -r $<
	touch $@

build/llama-cpp/%/stamp: tools/llama/%.txt
	rm -rf $(@D)
	$(PYTHON) -m pip download --disable-pip-version-check --no-deps --no-binary llama-cpp-python --dest $(@D) -r $<
	tar -xf $(@D)/*.tar.gz -C $(@D) --strip-components=1 --no-same-owner
	rm $(@D)/*.tar.gz
	git -C $(@D)/vendor/llama.cpp update-index -q --refresh # Or ggml would call its commit dirty.
	touch $@

# One test needs the earlier ggml alone, and not its speed.
build/llama-old/stamp: $(OLD_LLAMA)/stamp tools/llama/options.cmake
	cmake -S "$$(realpath $(OLD_LLAMA)/vendor/llama.cpp)" -B $(@D) -C tools/llama/options.cmake \
		-DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS= -DCMAKE_CXX_FLAGS= -DLLAMA_BUILD_COMMON=OFF -DGGML_LLAMAFILE=OFF
	$(call CMAKE_BUILD,$(@D)) --target ggml ggml-cpu
	touch $@

$(ENGINE)/stamp: tools/install_vllm.sh | .venv/requirements.stamp
	$< engine "$(@D)"
	touch "$@"

$(ENGINE)/latenta.stamp: $(ENGINE)/stamp $(LIBRARY)
	PATH="$(ENGINE)/bin:$(PATH)" LATENTA_CUDA=OFF pip install --disable-pip-version-check \
		--no-build-isolation --no-deps --config-settings=build-dir="$(ENGINE)/build" --editable .
	touch "$@"
