# shellcheck shell=bash
# What ./dev installs. Each function returns at once when its work is already done.

OLDEST_TORCH=build/tools/oldest-torch
EDITORS=build/tools/editors
LIBRARIES=build/tools/libraries
MANYLINUX=build/tools/manylinux

step() { printf '\n==> %s\n' "$*" >&2; }

fail() {
  echo "dev: $*" >&2
  exit 1
}

# beside INSTALLER COMMAND...: runs both at once, since installing keeps only one core busy.
beside() {
  "$1" &
  local installer=$!
  "${@:2}"
  wait "$installer"
}

# install_packages NAME...: Debian's or Ubuntu's. Other systems are told what to provide.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "dev: no apt-get here, so taking it that this system has its own $*" >&2
    return
  fi
  local package missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo "${as_root[@]}")
  fi
  step "Installing ${missing[*]}"
  # One unreachable source of the machine's own should not stop this.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

find_python() {
  local name
  for name in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  fail "Python 3.11 or newer is needed. Install one (Ubuntu 22.04: apt-get install python3.11)," \
    "or name one: PYTHON=/path/to/python ./dev setup"
}

create_python_environment() {
  if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    local python
    command -v python3 >/dev/null || install_packages python3
    python=$(find_python)
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
      install_packages "$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')"
    fi
    "$python" -m venv .venv
  fi
}

install_requirements() {
  if ! cmp -s .ci/requirements.txt .venv/requirements.txt; then
    step "Installing torch and the tools into .venv"
    .venv/bin/python -m pip install --quiet --disable-pip-version-check -r .ci/requirements.txt
    cp .ci/requirements.txt .venv/requirements.txt
  fi
}

install_build_tools() {
  local packages=(g++ cmake ninja-build ccache git ca-certificates catch2
    libasio-dev libcli11-dev libfmt-dev libtomlplusplus-dev nlohmann-json3-dev)
  command -v npm >/dev/null || packages+=(npm)
  install_packages "${packages[@]}"
  create_python_environment
}

install_test_tools() {
  local packages=(zsh fish)
  # Ubuntu has Chromium only as a snap. Without it the browser tests are skipped.
  if ! command -v chromium >/dev/null && grep -qx ID=debian /etc/os-release 2>/dev/null; then
    packages+=(chromium fonts-dejavu-core)
  fi
  install_packages "${packages[@]}"
}

# conda_environment FOLDER PACKAGE...
conda_environment() {
  local folder=$PWD/$1
  shift
  [[ $(cat "$folder/packages.txt" 2>/dev/null) != "$*" ]] || return 0
  command -v micromamba >/dev/null || fail "this suite needs micromamba, to install $*"
  step "Installing $*"
  rm -rf "$folder"
  micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@"
  echo "$*" >"$folder/packages.txt"
}

install_editors() {
  conda_environment "$EDITORS" nvim=0.12 code-server=4.114 stylua=2.5
  conda_environment build/tools/oldest-neovim nvim=0.11
}

# A compiler that links against glibc 2.28, and the libraries that are compiled into the program.
install_manylinux() {
  local platform=linux-64
  [[ $(uname -m) == x86_64 ]] || platform=linux-$(uname -m)
  conda_environment "$MANYLINUX" "gxx_$platform=13" "sysroot_$platform=2.28" patchelf \
    asio=1.29 cli11=2.4 fmt=9 nlohmann_json=3.11 tomlplusplus=3.3
}

# install_for_tests ENVIRONMENT [PACKAGE...]: what the tests import, at the versions of .venv.
install_for_tests() {
  grep -E '^(pytest|jsonschema|markdown-it|playwright|pynvim|safetensors)' .ci/requirements.txt |
    xargs "$1/bin/python" -m pip install --quiet --disable-pip-version-check "${@:2}"
}

install_oldest_torch() {
  conda_environment "$OLDEST_TORCH" python=3.11 pytorch-cpu=2.10 numpy pip
  install_for_tests "$OLDEST_TORCH"
}

# install_torch VERSION
install_torch() {
  local folder=build/tools/torch-$1
  [[ -x $folder/bin/python ]] || .venv/bin/python -m venv "$folder"
  step "Installing torch $1"
  install_for_tests "$folder" "torch==$1" numpy
}

# install_libraries_for TORCH...: what tests/e2e/real_code runs. Each torchtitan needs its own torch.
install_libraries_for() {
  local name
  for name in common "${@/#/torch-}"; do install_library_list "$name"; done
}

# install_library_list NAME: .ci/libraries/NAME.txt, if there is one, into a folder of its own.
install_library_list() {
  local list=.ci/libraries/$1.txt
  if [[ -f $list ]] && ! cmp -s "$list" "$LIBRARIES/$1.txt"; then
    step "Installing $list"
    rm -rf "${LIBRARIES:?}/$1"
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
      --target "$LIBRARIES/$1" -r "$list"
    cp "$list" "$LIBRARIES"
  fi
}

install_libraries() { install_libraries_for 2.10 2.14; }

# editor_task ARGUMENT...: runs editors/tasks, with the editors' own Node.js where it can be had.
editor_task() {
  if command -v micromamba >/dev/null; then install_editors; fi
  PATH=$PWD/$EDITORS/bin:$PATH editors/tasks "$@"
}

# configure NAME [CMAKE ARGUMENTS]: prepares build/NAME.
configure() {
  cmake -S . -B "build/$1" -G Ninja --log-level=WARNING \
    -DSHARDLENS_TESTS=ON -DSHARDLENS_UNITY=ON "${@:2}" >/dev/null
}

# build NAME [TARGET]
build() {
  step "Building build/$1"
  cmake --build "build/$1" --parallel "$(nproc)" --target "${2:-all}"
}
