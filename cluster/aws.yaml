# A Ray cluster on AWS: a head without a GPU, and spot GPU workers that start when there is work and stop when idle.
# docs/clusters.md says how to use it. It has been checked against Ray's schema, but never launched.
cluster_name: layertap
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # A stopped node's disk would still be billed.

auth:
  ssh_user: ubuntu

# Running code on the cluster requires the token that `ray up` generates and distributes.
auth_mode: token

head_node_type: head
available_node_types:
  head: # Runs the driver and the probes.
    node_config:
      InstanceType: m7i.4xlarge
      # Its NVIDIA driver must be 580 or later.
      ImageId: &image ami-00000000000000000 # Change: a Deep Learning Base GPU AMI (Ubuntu 24.04) of your region.
      IamInstanceProfile: &role
        Name: layertap # Change: a profile that may use the store's bucket, and for the head also start instances.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 300, VolumeType: gp3, Encrypted: true }
    resources: { CPU: 16 }
  gpu:
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g6e.2xlarge # One L40S of 48 GB. A model that needs several GPUs needs them on one node.
      ImageId: *image
      IamInstanceProfile: *role
      BlockDeviceMappings: *disk
      InstanceMarketOptions: { MarketType: spot }
    # layertap reads the cluster's maximum size from these. With no CPU resource, probes never start a GPU node.
    resources: { CPU: 0, GPU: 1 }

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
  # Triton compiles its launchers with gcc.
  - dpkg -s python3-venv build-essential >/dev/null 2>&1 || (sudo apt-get update -q && sudo apt-get -o DPkg::Lock::Timeout=600 install -qy python3-venv build-essential)
  - echo 'export AWS_REGION=us-west-2' > ~/layertap-region.sh # Change: the region of the store's bucket.
  # At the top, since most .bashrc files end early for a shell with no terminal.
  - touch ~/.bashrc; grep -q layertap-env ~/.bashrc || printf '%s\n' 'source ~/layertap-env/bin/activate' 'source ~/layertap-region.sh' "$(cat ~/.bashrc)" > ~/.bashrc
head_setup_commands:
  - cd ~/layertap-job; test ! -d layertap || cd layertap; bash cluster/setup_node.sh head boto3
worker_setup_commands:
  - cd ~/layertap-job; test ! -d layertap || cd layertap; bash cluster/setup_node.sh worker

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
