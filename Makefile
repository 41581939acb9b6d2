# Every target sets up what it needs, in .venv and js/node_modules.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# Another build or version, as in TORCH="torch --index-url https://download.pytorch.org/whl/cpu".
TORCH ?= $(shell grep '^torch==' constraints.txt)
NODE_MODULES := js/node_modules/.package-lock.json
# The bridge is also tested against the oldest treescope that we support.
OLD_TREESCOPE := $(VENV)/treescope-0.1.10
COMPAT := $(VENV)/compat
WORKERS ?= auto
# Each worker has one thread and takes a file at a time, so the file's fixtures start once.
PYTEST := -m pytest --numprocesses=$(WORKERS) --maxprocesses=8 --dist=loadfile --no-loadscope-reorder
ENVIRONMENTS := compat-newest compat-oldest compat-colab
pytest $(ENVIRONMENTS): export OMP_NUM_THREADS := 1
# Tests start dozens of interpreters, which would each compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test compat compat-setup $(ENVIRONMENTS) compat-firefox
.PHONY: lint typecheck js-test pytest bench bundle format constraints chromium

# The separate configuration folder keeps out personal settings, which may turn the token off.
demo: $(VENV)/.demo
	JUPYTER_CONFIG_DIR=$(VENV)/jupyter $(BIN)/jupyter lab notebooks/tour.ipynb --allow-root \
		--LabApp.default_url=/lab/tree/tour.ipynb \
		--config="$(CURDIR)/jupyter-config/jupyter_lab_config.py" $(ARGS)

test: lint typecheck js-test pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check

typecheck: $(VENV)/.dev
	$(BIN)/mypy

js-test: $(VENV)/.dev $(NODE_MODULES)
	cd js && npm run check && npm test && npm run stale

pytest: $(VENV)/.dev $(OLD_TREESCOPE) chromium
	$(BIN)/python $(PYTEST) $(ARGS)

compat: $(ENVIRONMENTS) compat-firefox
compat-setup: $(patsubst %,$(COMPAT)/%/.installed,newest oldest colab firefox)

# Each environment runs what depends on the versions that set it apart.
TESTS_everywhere := compat internals observe
MARKED = $(shell grep -rl --include='test_*.py' pytest.mark.compat tests)
TESTS_newest = $(addprefix tests/,$(TESTS_everywhere) capture ops rerun questions/profile \
	device/test_stand_in.py device/test_faults.py) $(MARKED)
TESTS_oldest = $(addprefix tests/,$(TESTS_everywhere) capture ops extension records \
	bridge/test_treescope.py export/test_saved.py) $(MARKED)
TESTS_colab = $(addprefix tests/,$(TESTS_everywhere) extension)

$(ENVIRONMENTS): compat-%: $(COMPAT)/%/.installed chromium
	COMPAT_ENVIRONMENT=$* $(COMPAT)/$*/bin/python $(PYTEST) $(or $(ARGS),$(TESTS_$*))

# Firefox needs GTK and ALSA from the system, which come with Debian's Chromium.
compat-firefox: $(COMPAT)/firefox/.installed chromium
	$(BIN)/python -m pytest tests/compat/in_firefox.py

TOPICS ?= $(filter-out common __init__,$(basename $(notdir $(sort $(wildcard benchmarks/*.py)))))
bench: $(VENV)/.dev chromium
	@status=0; for topic in $(TOPICS); do \
		echo "== $$topic"; $(BIN)/python -m benchmarks.$$topic || status=1; \
	done; exit $$status

bundle: $(VENV)/.dev $(NODE_MODULES)
	cd js && npm run types && npm run build

format: $(VENV)/.dev $(NODE_MODULES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cd js && npm run fix

# Local version tags such as +cpu go, so that each platform gets its own build.
constraints:
	{ grep '^#' constraints.txt; \
		$(BIN)/python -m pip freeze --all --exclude-editable --exclude pip | sed 's/+.*//'; \
	} > constraints.new && mv constraints.new constraints.txt

chromium: $(VENV)/.dev
	@if command -v chromium || command -v chromium-browser; then :; \
	elif [ "$$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
			chromium chromium-headless-shell; \
	else $(BIN)/playwright install chromium; fi

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Set PYTHON to a Python 3.11 or later.")'
	$(PYTHON) -m venv $(VENV)

# torch goes first and alone, so that no other package's requirement chooses its build. uv installs
# the rest minutes sooner than pip. The pins were made on one Python and platform, and others may have
# no release that fits them.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	grep -v '^torch==' constraints.txt > $(VENV)/pins.txt
	$(PIP) $(PINNED) $(TORCH) || { $(UNPINNED) 'torch>=2.6'; }
	$(PIP) $(PINNED) uv \
		&& $(BIN)/uv pip install --quiet --python $(BIN)/python $(PINNED) --editable '.[$*]' \
		|| { $(UNPINNED) --editable '.[$*]'; }
	touch $@

PINNED := --constraint $(VENV)/pins.txt
UNPINNED := echo "The pinned versions do not install here, so pip chooses others." && $(PIP)

CREATE = $(if $(shell command -v micromamba),,$(error make compat needs micromamba on PATH, to get \
	other Pythons, torches and Firefox from conda-forge)) \
	rm -rf $(@D) && micromamba create --yes --quiet --prefix $(abspath $(@D)) \
	--override-channels --channel conda-forge
PYTHON_oldest := 3.11
PYTHON_colab := 3.13

UV_INSTALL = $(BIN)/uv pip install --quiet --python $(@D)/bin/python

# The package goes in last and without pins, as a user adds it. A test checks that nothing moved.
$(COMPAT)/%/.installed: tests/compat/%.txt tests/compat/tools.txt pyproject.toml | $(VENV)/.dev
	$(CREATE) python=$(PYTHON_$*) pip \
		$$(sed -n 's/^torch==/pytorch-cpu==/p; /^numpy==/p' $<)
	$(UV_INSTALL) --requirement $< --requirement tests/compat/tools.txt
	$(@D)/bin/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

# What a new install gets today. The target is phony, so each run takes the releases made since.
.PHONY: $(COMPAT)/newest/.installed
$(COMPAT)/newest/.installed: | $(VENV)/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(UV_INSTALL) --upgrade --editable . \
		--requirement tests/compat/newest.txt --requirement tests/compat/tools.txt

$(COMPAT)/firefox/.installed: | $(BIN)/python
	$(CREATE) firefox=157 geckodriver
	touch $@

$(OLD_TREESCOPE): | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ treescope==0.1.10

$(NODE_MODULES): js/package-lock.json
	cd js && npm ci --no-audit --no-fund
