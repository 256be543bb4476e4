#!/usr/bin/env bash
# Runs one Ray node for autotune on an Ascend server, in the foreground. Ctrl-C or SIGTERM ends it, with its trials.
# Trainers inherit this shell's environment, so start it where your training command works by hand.
set -euo pipefail

fail() {
  echo "node.sh: $*" >&2
  exit 2
}

case "${1:-}:${2:-}" in
  head:*) role=(--head --port "${RAY_PORT:-6379}" --include-dashboard=false) && shift ;;
  worker:?*:?*) role=(--address "$2") && shift 2 ;;
  *) fail "usage: node.sh head [RAY START OPTION...], or node.sh worker HEAD:PORT [RAY START OPTION...]" ;;
esac

ray=$(command -v "${RAY:-ray}") || fail "cannot find ${RAY:-ray}. Set RAY to the ray program that was installed with autotune."

cann_env=/usr/local/Ascend/cann/set_env.sh
[[ -r $cann_env ]] || cann_env=/usr/local/Ascend/ascend-toolkit/set_env.sh # where older releases put it
cann_env=${CANN_ENV:-$cann_env}
if [[ $cann_env != none ]]; then
  [[ -r $cann_env ]] || fail "cannot read $cann_env. Set CANN_ENV to CANN's set_env.sh, or to none on a node without cards."
  source_cann() { # in a function, so that it sees none of our arguments
    # shellcheck source=/dev/null
    source "$cann_env"
  }
  set +eu # it extends variables that may be unset
  source_cann
  set -eu
fi

if [[ -z ${NPUS:-} ]]; then
  if [[ -n ${ASCEND_RT_VISIBLE_DEVICES+set} ]]; then
    IFS=, read -ra cards <<<"$ASCEND_RT_VISIBLE_DEVICES"
  else
    shopt -s nullglob
    cards=(/dev/davinci[0-9]*)
  fi
  NPUS=${#cards[@]}
fi
[[ $NPUS =~ ^(0|[1-9][0-9]*)$ ]] || fail "NPUS=$NPUS: give a whole number of cards."

export RAY_AUTH_MODE=token
token_file=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
if [[ -z ${RAY_AUTH_TOKEN:-} && ! -s $token_file ]]; then
  [[ ${role[0]} == --head ]] || fail "there is no token in $token_file. Copy the head's there, with mode 600."
  mkdir -p "$(dirname "$token_file")"
  (umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$token_file")
  echo "node.sh: wrote a new token to $token_file. Copy it to each worker." >&2
fi

export RAY_worker_niceness=0           # else trainers run at nice 15
export RAY_memory_monitor_refresh_ms=0 # else Ray kills the watcher of a trainer that fills the machine's memory

# Keep Ray from calling out: its usage report, and its search for a cloud's metadata service, which this file prevents.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
if [[ ${role[0]} == --head && ! -e $HOME/ray_bootstrap_config.yaml ]]; then
  echo '{}' >"$HOME/ray_bootstrap_config.yaml"
fi

# Only small messages pass through Ray, which would otherwise set aside a third of the memory.
exec "$ray" start --block "${role[@]}" ${NODE_IP:+--node-ip-address "$NODE_IP"} \
  --resources "{\"NPU\": $NPUS, \"TPU\": 0}" --object-store-memory 200000000 "$@"
