# Sourced by the other scripts: enters the checkout and its virtual environment, which is made on first use.
# PYTHON names the interpreter (3.11 or newer) and MOE_FUSE_VENV the environment's folder.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=${MOE_FUSE_VENV:-.venv}
[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
source "$venv/bin/activate"

# Installs this checkout with the given extras. The Python code is used in place; the C++ is rebuilt where it changed.
install_project() {
  echo "Building and installing moe-fuse in $venv ..." >&2
  pip install --quiet --config-settings=build-dir="$VIRTUAL_ENV/build" --editable ".${1:+[$1]}"
}
