#!/usr/bin/env bash
# Turns model.atc.onnx into an .om: builds the operators in ops/, installs them in opp/ and runs ATC.
# If there is an NPU, it then runs selftest.py. It needs the CANN toolkit and nothing else:
#
#   source /usr/local/Ascend/ascend-toolkit/set_env.sh
#   bash convert.sh [MORE_ATC_FLAGS]
#
# Exit status: 0 done, 1 a step failed, 2 a tool is missing or a file of yours is in the way.
set -euo pipefail
shopt -s nullglob

soc=@SOC@
operators=(@OPERATORS@) # none with --kernels cann
stages=(@STAGES@) # the folders that hold a model
convert_stages() {
  @ATC_RUNS@
}

record=.moe-fuse.sha256 # the files that moe-fuse wrote here; no other is removed or replaced
log_heading="# written by convert.sh of moe-fuse"
# ATC adds the host's system and architecture to the name when shapes are ranged.
om_names=(model.om model_linux_aarch64.om model_linux_x86_64.om)

fail() {
  printf '%s\n' "$2" >&2
  exit "$1"
}

in_the_way() {
  fail 2 "$PWD/$1 was not written by moe-fuse, or was changed since; move it away"
}

start_log() {
  if [[ -L $1 ]] || [[ -e $1 && $(head -n 1 "$1" 2>/dev/null | tr -d '\000') != "$log_heading" ]]; then
    in_the_way "$1"
  fi
  echo "$log_heading" >"$1"
}

remove_earlier_oms() {
  local stage name om
  for stage in "${stages[@]}"; do
    for name in "${om_names[@]}"; do
      om=${stage#.}/$name && om=${om#/}
      [[ -e $om || -L $om ]] || continue
      [[ -f $om && ! -L $om && -f $record ]] && grep -qxF "$(sha256sum "$om")" "$record" || in_the_way "$om"
      rm "$om"
    done
  done
}

# opp/installed lists the package's files, so that whatever else is in opp/ stays.
uninstall_operators() {
  [[ ! -e opp || -f opp/built-from ]] || in_the_way opp
  mkdir -p opp
  : >opp/built-from
  [[ ! -f opp/installed ]] || (cd opp && xargs -0 rm -f -- <installed)
}

require_cann() {
  local remedy="source CANN's set_env.sh, or copy $PWD to a host with CANN, and run convert.sh in it"
  [[ -d ${ASCEND_HOME_PATH:-} ]] || fail 2 "CANN was not found: ASCEND_HOME_PATH names no folder; $remedy"
  for tool in atc ${operators[0]+msopgen}; do
    command -v "$tool" >/dev/null || fail 2 "CANN was not found: $tool is not on PATH; $remedy"
  done
}

# Runs a command with its output in build.log. The first argument says what to do if it fails.
build_step() {
  "${@:2}" >>"$here/build.log" 2>&1 </dev/null || fail 1 "$1; the log is $here/build.log"
}

build_operators() {
  # msopgen refuses links, non-ASCII paths and files that others may write; CANN's scripts split paths at spaces.
  scratch=$(realpath "$(mktemp -d)")
  trap 'rm -rf "$scratch"' EXIT
  start_log build.log
  uninstall_operators
  cp -r ops "$scratch/ops"
  chmod -R go-w "$scratch"
  cd "$scratch"
  if [[ ${operators[0]+set} ]]; then build_package; else build_plugin; fi
  install_operators
}

# CANN's own operators need no device compiler.
build_plugin() {
  local folder=opp/vendors/moe_fuse/framework/onnx
  mkdir -p "$folder"
  build_step "the plugin did not build: check that g++ is installed, and report a compiler error with the CANN version" \
    g++ -std=c++11 -O2 -shared -fPIC -D_GLIBCXX_USE_CXX11_ABI=0 -isystem "$ASCEND_HOME_PATH/include" \
    ops/framework/cann_plugin/*.cc -L"$ASCEND_HOME_PATH/lib64" -lregister -lgraph -o "$folder/libcust_onnx_parsers.so"
}

build_package() {
  local mode=0 # 0 makes the project, 1 adds to it
  for operator in "${operators[@]}"; do
    build_step "msopgen could not generate $operator: check that CANN is 8.1 or later and its Python packages import" \
      msopgen gen -i "$scratch/ops/operators.json" -f onnx -c "ai_core-$soc" -lan cpp -op "$operator" -m "$mode" \
      -out "$scratch/project"
    mode=1
  done
  rm -f project/op_kernel/*_tiling.h # newer releases put a stub here
  cp -rf ops/op_host ops/op_kernel ops/framework project

  cd project
  # ATC imports a package's kernels by its vendor's name, so the default would clash with the user's own operators.
  sed -i 's/"customize"/"moe_fuse"/' CMakePresets.json
  local advice="check that cmake, make and g++ are installed, and report a compiler error with the CANN version"
  build_step "the operators did not build: $advice" bash build.sh
  # build.sh can report success after a failed step.
  local installers=(build_out/custom_opp_*.run)
  ((${#installers[@]})) || fail 1 "the build made no operator package: $advice; the log is $here/build.log"
  build_step "the operator package did not install" bash "${installers[0]}" --install-path="$scratch/opp"
}

install_operators() {
  cd "$here"
  chmod -R u+w "$scratch/opp"
  # The installer's own file names the temporary folder.
  rm -f "$scratch"/opp/vendors/*/bin/set_env.bash
  (cd "$scratch/opp" && find . ! -type d -print0) >opp/installed
  cp -a "$scratch/opp/." opp
  cat >opp/set_env.bash <<'EOF'
for vendor in "$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"/vendors/*/; do
  export ASCEND_CUSTOM_OPP_PATH=${vendor%/}${ASCEND_CUSTOM_OPP_PATH:+:$ASCEND_CUSTOM_OPP_PATH}
done
EOF
}

# Everything that the installed operators depend on.
build_inputs() {
  printf '%s\n' "$soc" "$(uname -m)" "$(realpath "$ASCEND_HOME_PATH")"
  find ops -type f -exec cksum {} + | LC_ALL=C sort
}

advice_for() {
  if [[ $2 =~ FusedInferAttentionScore|RmsNorm|RotaryPositionEmbedding && $2 != *MoeFuse* ]]; then
    echo "CANN's fused operator does not take this layer; convert again with --no-fused-layers, and please report it"
    return
  fi
  case $1 in
    E16005) echo "This ATC takes one opset import only; use the model.atc.onnx that moe-fuse wrote, unedited" ;;
    E16002 | E19010 | E13010 | EZ9010)
      if [[ $2 == *MoeFuse* ]]; then
        echo "ATC did not load the plugins in opp/; delete that folder to rebuild it, and read build.log"
      else
        echo "This CANN cannot parse the operator; use CANN 8.5 or later, and check each --allow-op"
      fi
      ;;
    E10501 | EZ0501) echo "The operator has no prototype; install CANN's operator package for $soc, and rebuild opp/" ;;
    EZ3002 | EZ3003) echo "No kernel takes the operator's types; try --dtype fp16, or install CANN's kernels for $soc" ;;
    E40021) echo "A kernel did not compile; run again with --log=debug, and report it if its name starts with MoeFuse" ;;
    E10002 | E1001[16] | E1003[156] | E1004[06]) echo "ATC refused the shapes; check --input-shape and --dynamic-dims" ;;
    E10001) echo "ATC refused a flag's value; compare it with atc --help" ;;
    E19022) echo "The model does not fit in memory; use --dtype fp16 or bf16, or smaller shapes" ;;
    EC0010 | E40002) echo "ATC cannot use this Python; put the python3 that has CANN's packages first on PATH" ;;
  esac
}

# ATC prints a chain of coded messages. The first one that we know is the most useful.
explain_atc_failure() {
  local line advice first=""
  while IFS= read -r line; do
    [[ $line =~ (^|[^[:alnum:]])(E[0-9A-Z][0-9]{4})([^0-9]|$) ]] || continue
    advice=$(advice_for "${BASH_REMATCH[2]}" "$line")
    if [[ -n $advice ]]; then
      echo "${line%.}. $advice"
      return
    fi
    first=${first:-${line%.}}
  done < <(LC_ALL=C tr -d '\000-\011\013-\037' <atc.log)
  echo "${first:-it gave no error code}. Run again with --log=debug among ATC's flags"
}

# Converts the model in the folder $1, and adds the .om to $made.
run_atc() {
  local folder=${1#.} om
  cd "$1"
  start_log atc.log
  if ! atc "${@:2}" >>atc.log 2>&1 </dev/null; then
    rm -f "${om_names[@]}"
    fail 1 "ATC failed: $(explain_atc_failure); the log is $PWD/atc.log"
  fi
  for om in "${om_names[@]}"; do
    if [[ -f $om ]]; then
      cd "$here"
      made+=("${folder:+$folder/}$om")
      sha256sum "${made[-1]}" >>"$record"
      return
    fi
  done
  fail 1 "ATC reported success but wrote no .om; check the flags that were passed to it; the log is $PWD/atc.log"
}

run_selftest() {
  if python3 -c "import numpy" 2>/dev/null; then
    python3 selftest.py --if-device </dev/null || exit 1
  else
    echo "The self-test did not run: the first python3 on PATH has no numpy."
  fi
}

cd "$(dirname "${BASH_SOURCE[0]}")"
here=$PWD
umask 022
require_cann
remove_earlier_oms
if ! build_inputs | cmp -s - opp/built-from; then
  echo "== Building the operators"
  build_operators
  build_inputs >opp/built-from
fi
source opp/set_env.bash
echo "== Running ATC"
made=()
convert_stages "$@"
echo "== Running the self-test"
run_selftest
printf '%s\n' "$here/${made[0]}"
