PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Each lowering forks, and huge pages spare the child a quarter of its page faults.
PYTEST := GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup
# uv installs no bytecode, and without any each new process spends ten seconds compiling torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test sweeps lint table reference faults fuzz singles pairs architectures pretrained top1 latency gains generation zoo census bench

# uv installs the pinned torch in seconds, also where pip is held to an older one.
$(READY): setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[test,lint,models,bench]'
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target .venv/older-qnn 'onnxruntime-qnn==2.6.*'
	touch $@

demo: $(READY)
	$(BIN)/python examples/qualcomm/hunyuan_video_encoder.py

test: $(READY)
	$(PYTEST) -m 'not rule_off and not sweep' $(ARGS)

sweeps: $(READY)
	$(PYTEST) -m sweep $(ARGS)

faults: $(READY)
	$(PYTEST) -m rule_off
	$(BIN)/python -m benchmarks.faults $(ARGS)

# mypy cannot follow an editable install, so it reads the packages through links with their import names.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/mypy
	ln -sfn ../../backends/qualcomm build/mypy/qnn_passes
	ln -sfn ../../cli build/mypy/qnn_passes_cli
	MYPYPATH=build/mypy $(BIN)/mypy -p qnn_passes -p qnn_passes_cli

table: $(READY)
	$(BIN)/pytest backends/qualcomm/tests/test_case_table.py --update-table

reference: $(READY)
	$(BIN)/pytest backends/qualcomm/tests/test_manual.py -k reference --update-table

fuzz singles pairs architectures pretrained top1 latency gains generation zoo census bench: $(READY)
	$(BIN)/python -m benchmarks.$@ $(ARGS)
