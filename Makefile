PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin
# Offline, from the source tree, in the Python at hand.
HERE := PYTHONPATH=src:. HF_HUB_OFFLINE=1 $(PYTHON)

.PHONY: demo lint kernels test slow-tests frameworks-check bench kills gpu-check simulated-gpu-check

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_QUESTION := --chat --prompt "What is rankwise?" --max-new-tokens 32

demo: $(VENV)/.ready
	$(BIN)/python examples/write_demo_data.py runs/demo/chats.jsonl
	$(BIN)/rankwise generate --model $(DEMO_MODEL) $(DEMO_QUESTION)
	$(BIN)/rankwise train --model $(DEMO_MODEL) --data runs/demo/chats.jsonl --lora 16 --epochs 4 --batch 2 --seq 128 \
		--lr 1e-3 --out runs/demo/tuned --overwrite
	$(BIN)/rankwise generate --model runs/demo/tuned $(DEMO_QUESTION)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiled beside the linters, so that each test worker does not compile its own.
kernels: $(VENV)/.ready
	$(BIN)/python -m tests.preload

test: $(VENV)/.ready
	$(MAKE) --no-print-directory --jobs 2 lint kernels
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

slow-tests: $(VENV)/.ready
	$(BIN)/pytest -q -m slow --numprocesses 2 --dist loadfile

frameworks-check: $(VENV)/.peers
	$(BIN)/pytest -q -m frameworks tests/frameworks

# Too long for `test`. The second needs root.
kills: $(VENV)/.ready
	$(BIN)/python -m tests.train.kills
	$(BIN)/python -m tests.internode.restarts

bench: $(VENV)/.peers
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks $(ONLY)

gpu-check:
	$(HERE) -m tests.gpu_check

simulated-gpu-check: $(VENV)/.ready
	HF_HUB_OFFLINE=1 $(BIN)/python -m tests.gpu_check --simulated

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable '.[dev]'
	touch $@

$(VENV)/.peers: $(VENV)/.ready
	$(BIN)/pip install --quiet torch==$(TORCH) --editable '.[peers]'
	touch $@
