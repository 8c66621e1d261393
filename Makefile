UV := .tools/bin/uv
BIN := $(CURDIR)/.venv/bin
PYTEST := -m pytest -q
VIEW_SOURCES := $(shell find src -type f) slotviz/plots/theme.json scripts/bundle.mjs
export PATH := $(BIN):$(PATH)

.PHONY: demo build test test-quick test-install lint format bench locks tools browser

demo: build
	$(BIN)/jupyter lab demo.ipynb --ip=127.0.0.1 $$([ "$$(id -u)" = 0 ] && echo --allow-root) $(LAB_FLAGS)

build: .venv/.installed

test: build browser .envs/ipykernel6/.synced
	npm test
	$(BIN)/python $(PYTEST) -n 2 --dist loadfile

test-quick: build
	npm test
	$(BIN)/python $(PYTEST) -m "not slow and not browser"

test-install: build browser
	$(BIN)/python $(PYTEST) tests/install/check_install.py

lint: .venv/.synced node_modules/.synced
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	npx biome ci
	npx tsc

format: .venv/.synced node_modules/.synced
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	npx biome check --write

bench: build
	$(BIN)/python benchmarks/overhead.py

COMPILE := $(UV) pip compile --quiet --universal --no-header --no-annotate
locks: | $(UV)
	$(COMPILE) pyproject.toml --python-version 3.10 --extra all --group dev -o locks/dev.txt
	echo 'ipykernel<7 nest-asyncio' | tr ' ' '\n' | $(COMPILE) - --no-deps -o locks/ipykernel6.txt

tools browser:
	@scripts/require.sh $@

$(UV): | tools
	@scripts/require.sh uv

.venv/.synced: locks/dev.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python python3 .venv
	$(UV) pip sync --quiet --python .venv $<
	touch $@

node_modules/.synced: package-lock.json | tools
	npm ci --no-audit --no-fund
	touch $@

# An editable install copies the extension rather than linking it, so it is redone after a build.
.venv/.installed: .venv/.synced node_modules/.synced pyproject.toml $(VIEW_SOURCES)
	npm run --silent build
	SKIP_JUPYTER_BUILDER=1 $(UV) pip install --quiet --python .venv --no-deps --no-build-isolation --reinstall -e .
	touch $@

# Put in front of .venv by the browser tests' second kernel.
.envs/ipykernel6/.synced: locks/ipykernel6.txt .venv/.synced
	$(UV) pip sync --quiet --python .venv --target $(@D) $<
	touch $@
