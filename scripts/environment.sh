# Sourced by the other scripts: enters the checkout and its virtual environment, which is made on first use.
# PYTHON names the interpreter (3.10 or newer) and MOE_FUSE_VENV the environment's folder.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=${MOE_FUSE_VENV:-.venv}
[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
source "$venv/bin/activate"

# The objects are kept, so a later install compiles only the C++ that changed.
export SKBUILD_BUILD_DIR=$VIRTUAL_ENV/build

# Installs this checkout with the given extras. The Python code is used in place.
install_project() {
  echo "Building and installing moe-fuse in $venv ..." >&2
  pip install --quiet --no-compile --editable ".${1:+[$1]}"
}
