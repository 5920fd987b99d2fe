# Sourced by the other scripts. Enters the checkout and its virtual environment, making that first.
#   NPU_SIM_VENV   the environment's folder (default .venv)
#   NPU_SIM_TORCH  the torch to install if it has none (default torch==2.16.0)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

venv=$(realpath -m "${NPU_SIM_VENV:-.venv}")
[ -x "$venv/bin/python" ] || python3 -m venv "$venv"
export PATH="$venv/bin:$PATH"
export NPU_SIM_BUILD_DIR="$venv/build/plain"

has_module() { python -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$1'))"; }
has_module ninja || pip install --quiet 'pip>=25.1' 'setuptools>=77' cmake ninja numpy
has_module torch || pip install --quiet "${NPU_SIM_TORCH:-torch==2.16.0}"

# The build folder is kept, so that a second call compiles only what has changed.
install_project() {
  echo "Building torch_npu_sim in $venv"
  rm -rf build/lib.*
  # Such as the pybind11 that conda's torch was built with.
  local requirements
  requirements=$(python -c 'from setuptools.build_meta import get_requires_for_build_wheel as get
print("", *get())' | tail -n1)
  # shellcheck disable=SC2086
  pip install --quiet pip $requirements
  pip install --quiet --no-build-isolation .
}

run_pytest() {
  # Threads that spin while they wait would take the cores of the other workers.
  OMP_WAIT_POLICY=passive pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=worksteal "$@"
}

install_from_debian() {
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq "$@"
}

# Without the system's GoogleTest, CMake downloads it. Where it could not, this installs Debian's.
provide_googletest() {
  if [ ! -d /usr/include/gtest ] && command -v apt-get >/dev/null &&
    ! timeout 20 git ls-remote https://github.com/google/googletest.git HEAD >/dev/null 2>&1; then
    install_from_debian libgtest-dev
  fi
}
