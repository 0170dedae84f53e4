#!/usr/bin/env bash
# Runs `rlserve train` with a rank on every GPU of a Slurm allocation. Its arguments are those of `rlserve train`:
#
#   sbatch --nodes 2 --gpus-per-node 8 examples/slurm/train.sbatch job.yaml --out /shared/runs/first
#
# It starts Ray on each node, and the job on that cluster. Activate rlserve's environment before you submit.
# Without GPUs, set RANKS_PER_NODE. docs/guides/cluster.md has more.
#
#SBATCH --job-name=rlserve
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit, the job saves its last finished step and stops.
#SBATCH --signal=B:TERM@600
set -euo pipefail

ranks_per_node=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:?ask for --gpus-per-node, or set RANKS_PER_NODE}}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address_of() { getent ahostsv4 "$1" | awk 'NR == 1 { print $1 }'; }
head=$(address_of "${nodes[0]}") port=${RAY_PORT:-6379}

# Only this job knows the token, so nobody else on the network can run code on its cluster.
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
export RAY_worker_niceness=0  # Ray's default of 15 would put the ranks and replicas behind everything else

# Slurm ends these steps, and all that they have started, when this script exits.
start_ray() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_ON_NODE" --overlap \
    ray start --block --node-ip-address="$(address_of "$1")" "${@:2}" > /dev/null &
}

wait_for_nodes() {
  timeout 600 python - "$head" "$port" "$1" <<'PYTHON' || { echo "Ray didn't start on $1 nodes" >&2; exit 1; }
import socket, sys, time
import ray

host, port, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
while socket.socket().connect_ex((host, port)):
    time.sleep(1)
ray.init(f"{host}:{port}", logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < count:
    time.sleep(1)
PYTHON
}

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$head:$port"
done
wait_for_nodes "${#nodes[@]}"

rlserve train "$@" ranks=$((ranks_per_node * ${#nodes[@]})) service.address="$head:$port" &
job=$!
trap 'kill -TERM "$job"; wait "$job"; exit' TERM
wait "$job"
