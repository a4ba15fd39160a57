# A Ray cluster on your own machines, reached over SSH. docs/clusters.md says how to use it.
# Each machine needs rsync, and any python3 with its venv module. One with a GPU also needs gcc, for Triton, and
# NVIDIA driver 580 or later.
cluster_name: layertap

provider:
  type: local
  head_ip: 192.0.2.1 # Change these to your machines' addresses.
  worker_ips: [192.0.2.2, 192.0.2.3]

auth:
  ssh_user: ubuntu
  # The head gets a copy of this key, to start the workers with, so use one made for this cluster.
  ssh_private_key: ~/.ssh/layertap

# Running code on the cluster requires the token that `ray up` generates and distributes.
auth_mode: token

# The directory that you run `ray up` from: the clone of layertap, or a directory that contains it as layertap/.
# Relative paths in a submitted command start here.
file_mounts:
  ~/layertap-job: .
  # For gated models, uncomment this to copy the token of `hf auth login` to every node, over SSH.
  # ~/.cache/huggingface/token: ~/.cache/huggingface/token
rsync_exclude: ["**/.git", "**/.venv", "**/__pycache__", "**/.env", "**/runs"]

# The head's Python and package versions, which each worker installs.
cluster_synced_files: [~/layertap-versions]

setup_commands:
  # At the top, since most .bashrc files end early for a shell with no terminal.
  - touch ~/.bashrc; grep -q layertap-env ~/.bashrc || printf '%s\n' 'source ~/layertap-env/bin/activate' "$(cat ~/.bashrc)" > ~/.bashrc
head_setup_commands:
  - cd ~/layertap-job; test ! -d layertap || cd layertap; bash cluster/setup_node.sh head
worker_setup_commands:
  - cd ~/layertap-job; test ! -d layertap || cd layertap; bash cluster/setup_node.sh worker

# `ray stop` ends every Ray process that this user has on the machine.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
