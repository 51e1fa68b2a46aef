# Each target makes the virtual environment that it needs.
PYTHON ?= python3
BUILD_FILES = pyproject.toml setup.py $(wildcard csrc/*)
PYTEST = -m pytest -n auto --dist worksteal

# A sampler that does not build must fail the tests, rather than leave PyTorch to stand in.
.venv/ready .venv-oldest/ready: export FASTLOSS_STRICT_BUILD = 1

.PHONY: demo test test-all lint

demo: .venv-demo/ready
	.venv-demo/bin/python examples/train.py
	.venv-demo/bin/python -m fastloss

test: .venv/ready
	.venv/bin/python $(PYTEST)

# Every architecture, on the newest PyTorch and on the oldest that is supported.
test-all: .venv/ready .venv-oldest/ready
	.venv/bin/python $(PYTEST) --exhaustive
	.venv/bin/python $(PYTEST) tests/test_compile.py --architectures 89,100,120
	.venv/bin/python $(PYTEST) tests/test_compile.py --widths 128
	.venv-oldest/bin/python $(PYTEST)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv-demo/ready: PACKAGES = -e '.[demo]'
.venv/ready: PACKAGES = -e '.[demo,pml,test]'
# Triton 3.6's interpreter needs the older NumPy.
.venv-oldest/ready: PACKAGES = -e '.[demo,pml,test]' 'torch==2.11.*' 'numpy<2.4'

%/ready: $(BUILD_FILES)
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(PACKAGES)
	touch $@
