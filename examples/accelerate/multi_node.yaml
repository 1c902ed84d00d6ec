# Two machines with four GPUs each. Every machine needs the same data, and runs this with its own rank, 0 or 1:
#   accelerate launch --config_file examples/accelerate/multi_node.yaml \
#       --machine_rank RANK --main_process_ip ADDRESS_OF_RANK_0 examples/train_adaptive_scale.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 2
num_processes: 8 # on all machines together
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
