#!/usr/bin/env bash
# A whole study in one Slurm job: a Ray node on each server, then `autotune run` on the first.
#
#   sbatch --nodes=4 --gres=npu:8 launch/slurm.sbatch target.yaml [OPTION OF autotune run...]
#
# The GRES name is your site's. Submit the same line again to resume.
#SBATCH --job-name=autotune
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:TERM@120
set -euo pipefail

fail() {
  echo "slurm.sbatch: $*" >&2
  exit 3
}

[[ $# -gt 0 ]] || fail "usage: sbatch slurm.sbatch TARGET [OPTION...]"
# Slurm runs a copy of this file, so its neighbour cannot be found from $0.
node_script=${NODE_SCRIPT:-$SLURM_SUBMIT_DIR/launch/node.sh}
[[ -x $node_script ]] || fail "cannot run $node_script. Set NODE_SCRIPT to launch/node.sh, at a path that all nodes see."
autotune=${AUTOTUNE:-autotune}
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export RAY_PORT=${RAY_PORT:-6379}

# A token for this job alone. srun hands it to each node in the environment, so it is in no file.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

address_of() { # empty if the name only leads to loopback, as a machine's own may: Ray then chooses
  getent ahostsv4 "$1" | awk '$1 !~ /^127\./ && !found++ { print $1 }'
}

steps=()
start_node() {
  NODE_IP=$(address_of "$1") srun --nodes=1 --ntasks=1 --nodelist="$1" --export=ALL \
    --cpus-per-task="$SLURM_CPUS_ON_NODE" --cpu-bind=none "$node_script" "${@:2}" &
  steps+=($!)
}
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT

await() {
  local deadline=$((SECONDS + ${JOIN_SECONDS:-600})) step
  until "${@:2}" 2>/dev/null; do
    for step in "${steps[@]}"; do
      kill -0 "$step" 2>/dev/null || fail "a Ray node ended while waiting for $1. Its reason is above."
    done
    ((SECONDS < deadline)) || fail "gave up waiting for $1."
    sleep 1
  done
}
head_listens() { : <>"/dev/tcp/$head/$RAY_PORT"; }
all_have_joined() { (($("$autotune" doctor --address "$head:$RAY_PORT" --json | grep -c '"name":') >= ${#hosts[@]})); }

head=$(address_of "${hosts[0]}")
head=${head:-${hosts[0]}}
start_node "${hosts[0]}" head
await "the head" head_listens
for host in "${hosts[@]:1}"; do
  start_node "$host" worker "$head:$RAY_PORT"
done
await "all ${#hosts[@]} nodes" all_have_joined

# In the background, so that the warning before the time limit reaches it while it can still end its trials.
"$autotune" run "$@" --address "$head:$RAY_PORT" &
driver=$!
trap 'kill "$driver"; wait "$driver"; exit' TERM INT
wait "$driver"
