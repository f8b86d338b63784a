PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
# A command to run tests and sweeps under, such as one that disables the network.
SANDBOX ?=
# Each test process runs whole files, so that a module's fixtures are built once.
TEST_PROCESSES ?= auto
PARALLEL := --numprocesses $(TEST_PROCESSES) --maxprocesses 8 --dist loadfile --no-loadscope-reorder
unexport PYTHONDONTWRITEBYTECODE
FETCH_BACKBONE := from mmtlab.studies.config.presets import DEMO_BACKBONE; \
	from mmtlab.vision.feature_spec import PRETRAINED, resolve_backbone_weights; resolve_backbone_weights(DEMO_BACKBONE, PRETRAINED)
FETCH_EMBEDDINGS := from mmtlab.vision.alignment import CategorySettings; \
	from mmtlab.vision.hub import find_model_directory; find_model_directory(CategorySettings().embeddings)
FETCH_TRANSLATOR := from mmtlab.vision.hub import find_model_directory; find_model_directory("google-t5/t5-small")

.PHONY: install probes sweep lint test test-fast test-full testbed servers peers constraints code-keys

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c '$(FETCH_BACKBONE)'
	touch $@

# The dependencies of Hugging Face models, text adversaries, entity masks and the variant explicit.
probes: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[probes]'
	$(BIN)/mmtlab data fetch english
	$(BIN)/python -c '$(FETCH_EMBEDDINGS)'

sweep: $(INSTALLED)
	$(SANDBOX) $(BIN)/python experiments/sweep_chapter3.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The linters use one core, so they run beside the tests.
test: $(INSTALLED)
	$(MAKE) --jobs=2 --no-print-directory lint test-fast

test-fast: $(INSTALLED)
	$(SANDBOX) $(BIN)/pytest $(PARALLEL) -m 'not slow'

test-full: lint
	-$(BIN)/python -c '$(FETCH_TRANSLATOR)'
	$(SANDBOX) $(BIN)/pytest $(PARALLEL) -m 'not testbed'
	.ci/isolated $(BIN)/pytest -m testbed

# Starts the test cluster, runs ARGS or a shell on its head, and stops it.
testbed: $(INSTALLED)
	PYTHONPATH=infra .ci/isolated $(BIN)/python -m testbed $(ARGS)

# The programs that tests need and Debian lacks.
servers:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers --channel conda-forge \
		seaweedfs docker-compose

# The toolkits that the benchmarks compare with, on the newest Python and torch that Eole supports.
peers: $(INSTALLED)
	micromamba create --yes --quiet --prefix $(CURDIR)/.peers --channel conda-forge python=3.12 pip
	.peers/bin/python -m pip install --quiet eole==0.6.4 torchvision scikit-learn \
		aiohttp pytorch-ignite editdistance 'setuptools<80'
	.peers/bin/python -m pip install --quiet --no-deps --ignore-requires-python nmtpytorch==4.0.0

# Pins the versions installed in .venv.
constraints:
	$(BIN)/python -m pip list --format freeze --exclude mmtlab --exclude pip > constraints.txt

# Records the edited source. CHANGED is `none`, `all`, or the components whose results change.
code-keys: $(INSTALLED)
	$(BIN)/python -m mmtlab.cli.stamp_code_keys $(CHANGED)
