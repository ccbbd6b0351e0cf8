PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEVICE ?= cpu
RECIPE ?= configs/smollm2-$(DEVICE)-int8.toml
BUNDLE ?= engines/smollm2$(if $(filter-out cpu,$(DEVICE)),-$(DEVICE))
TEST_REQUIREMENTS := $(wildcard tests/*/requirements.txt)
# A Jetson's TensorRT is a system package.
VENV_FLAGS := $(if $(filter tensorrt,$(DEVICE)),--system-site-packages)
BUILD_INPUTS := pyproject.toml $(wildcard runtime/kernels/*)

.PHONY: demo test lint

demo: $(BUNDLE)/manifest.json $(VENV)/.$(DEVICE)
	$(BIN)/draftline run $(BUNDLE) "Explain how a refrigerator works, in one paragraph."
	$(BIN)/draftline bench $(BUNDLE) --limit 6 --drafter auto

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BUNDLE)/manifest.json: $(RECIPE) | $(VENV)/.$(DEVICE)
	$(BIN)/draftline export $(RECIPE) -o $(BUNDLE)

$(VENV)/.$(DEVICE): $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[$(DEVICE),export]"
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) $(TEST_REQUIREMENTS) | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[cpu,export,serve,check,train,dev]" $(addprefix -r ,$(TEST_REQUIREMENTS))
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
