#!/bin/sh
# Checks, or fetches, what the Makefile needs. Usage: require.sh tools|uv|browser
set -eu

fail() {
  echo "slotviz: $1" >&2
  exit 1
}
has() { command -v "$1" >/dev/null 2>&1; }

case "$1" in
tools)
  has git || fail "git is missing. Get it from https://git-scm.com or your package manager."
  has python3 && python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "Python 3.10 or later is missing. Get it from https://www.python.org/downloads."
  has node && has npm &&
    node -e 'const [a, b] = process.versions.node.split(".").map(Number);
      process.exit((a === 20 && b >= 19) || (a === 22 && b >= 12) || a > 22 ? 0 : 1)' ||
    fail "Node.js 20.19, 22.12 or later, with npm, is missing. Get it from https://nodejs.org."
  ;;
uv)
  mkdir -p .tools/bin
  if has uv && uv --version >/dev/null 2>&1; then
    ln -sf "$(command -v uv)" .tools/bin/uv
  else
    { python3 -m venv .tools && .tools/bin/pip install --quiet uv; } ||
      python3 -m pip install --quiet --upgrade --target .tools uv ||
      fail "uv could not be fetched. Install Python's venv (apt-get install python3-venv), or uv."
  fi
  ;;
browser)
  for name in "${BROWSER_PATH:-}" chromium chromium-browser google-chrome; do
    [ -n "$name" ] && has "$name" && exit 0
  done
  [ "$(id -u)" = 0 ] && as_root="" || as_root="sudo"
  if has apt-get; then
    $as_root apt-get update -qq && $as_root apt-get install -y -qq chromium >/dev/null && exit 0
  elif has dnf; then
    $as_root dnf install -y -q chromium && exit 0
  fi
  fail "Chromium is missing. Install it with your package manager, or set BROWSER_PATH to Chrome."
  ;;
esac
