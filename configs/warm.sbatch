#!/usr/bin/env bash
# Warms a sweep on a Ray cluster that lasts as long as the job:  sbatch warm.sbatch sweep.toml -g H100
# Submit it from an environment that has tlpool and that every node can see.
# It takes whole nodes, since two Ray clusters on one node would want the same ports.
#SBATCH --job-name=tlpool-warm
#SBATCH --nodes=4
#SBATCH --exclusive
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --mem-per-cpu=2G
#SBATCH --time=01:00:00
set -euo pipefail

# The token keeps other users of these machines out of the cluster.
RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

head=$(hostname) # this script runs on the job's first node
port=$((20000 + SLURM_JOB_ID % 10000))
# Ray would otherwise size its object store by the machine, and not by the job.
node=(--num-cpus "$SLURM_CPUS_PER_TASK" --object-store-memory $((2 << 30)) --block)
step=(srun --overlap --cpus-per-task "$SLURM_CPUS_PER_TASK")

"${step[@]}" --nodes 1 --ntasks 1 --nodelist "$SLURMD_NODENAME" \
  ray start --head --port "$port" --include-dashboard false "${node[@]}" &
for _ in $(seq 60); do
  (: <"/dev/tcp/$head/$port") 2>/dev/null && break
  sleep 2
done

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
  "${step[@]}" --nodes "$others" --ntasks "$others" --exclude "$SLURMD_NODENAME" \
    ray start --address "$head:$port" "${node[@]}" &
fi

# Nodes are used as they join, whatever cards they have. Slurm ends Ray when this script ends.
tlpool warm --address "$head:$port" --placement any --wait 120 "$@"
