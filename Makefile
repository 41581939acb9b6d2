# Every target sets up what it needs, in .venv and js/node_modules.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NODE_MODULES := js/node_modules/.package-lock.json
# The bridge is also tested against the oldest treescope that we support.
OLD_TREESCOPE := $(VENV)/treescope-0.1.10

.PHONY: demo test lint typecheck js-test pytest bench bundle format constraints chromium

# The separate configuration folder keeps out personal settings, which may turn the token off.
demo: $(VENV)/.demo
	JUPYTER_CONFIG_DIR=$(VENV)/jupyter $(BIN)/jupyter lab notebooks/tour.ipynb --allow-root \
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
	$(BIN)/python -m pytest $(ARGS)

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
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium; \
	else $(BIN)/playwright install chromium; fi

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Set PYTHON to a Python 3.11 or later.")'
	$(PYTHON) -m venv $(VENV)

# torch goes first and alone, so that no other package's requirement chooses its build.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) $$(grep '^torch==' constraints.txt)
	$(INSTALL) --editable '.[$*]'
	touch $@

$(OLD_TREESCOPE): | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ treescope==0.1.10

$(NODE_MODULES): js/package-lock.json
	cd js && npm ci --no-audit --no-fund
