#!/usr/bin/env bash
# Runs one mmtlab command on a Ray cluster made of the job's nodes:
#
#   sbatch --nodes=4 --gpus-per-node=4 infra/slurm/mmtlab.sbatch sweep --data DIR --out DIR
#
# Activate mmtlab's environment first. If the job times out, submit it again: it resumes.
# The job continues without a node that is lost, and is requeued if that was its first node.
#SBATCH --job-name=mmtlab
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=/tmp/mmtlab-$SLURM_JOB_ID  # short, since Ray's sockets are under it
head=$SLURMD_NODENAME
port=$((20000 + SLURM_JOB_ID % 10000))
address=$(scontrol show node "$head" | grep -oP 'NodeAddr=\K\S+'):$port

# Ray would count all of a node's cores, not those that Slurm allocated.
# shellcheck disable=SC2016
start='exec ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" "$@"'
srun --overlap --whole --nodes=1 --ntasks=1 --nodelist="$head" \
  sh -c "$start" ray --head --port="$port" --include-dashboard=false &
steps=($!)
trap 'kill "${steps[@]}" 2>/dev/null' EXIT

wait_for_nodes() {
  python - "$address" "$1" <<'END'
import subprocess, sys, time
count = "import ray, sys; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))"
deadline = time.monotonic() + 600
while subprocess.run([sys.executable, "-c", count, *sys.argv[1:]], capture_output=True).returncode:
    if time.monotonic() > deadline:
        sys.exit("Ray did not start on every node.")
    time.sleep(2)
END
}
wait_for_nodes 1
if ((SLURM_JOB_NUM_NODES > 1)); then
  others=$((SLURM_JOB_NUM_NODES - 1))
  srun --overlap --whole --no-kill --kill-on-bad-exit=0 --wait=0 \
    --nodes=$others --ntasks=$others --exclude="$head" \
    sh -c "$start" ray --address="$address" &
  steps+=($!)
  wait_for_nodes "$SLURM_JOB_NUM_NODES"
fi

RAY_ADDRESS=$address mmtlab "$@"
