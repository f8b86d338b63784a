# `ray up infra/ray-up/aws.yaml` copies this machine's Ray token to the hosts, or creates one. It opens
# only SSH externally. Hosts access S3 through an instance profile, so no key is copied.
cluster_name: mmtlab
auth_mode: token
max_workers: 16
idle_timeout_minutes: 5

provider:
  type: aws
  region: eu-west-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: registry.example.org/mmtlab:VERSION
  container_name: mmtlab
  run_options: ["--ulimit nofile=65536:65536"]

available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.2xlarge
      # Amazon's latest Ubuntu 24.04 image with Docker and the NVIDIA driver.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # It must also allow managing EC2 instances, ssm:GetParameters for that image, and
      # iam:PassRole for the workers' role.
      IamInstanceProfile: {Name: HEAD_PROFILE_THAT_CAN_USE_THE_BUCKET}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: g6.xlarge
      ImageId: *image
      IamInstanceProfile: {Name: PROFILE_THAT_CAN_USE_THE_BUCKET}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
head_node_type: head

# The image has all dependencies, which the launcher's default commands would reinstall.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
