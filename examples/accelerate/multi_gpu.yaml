# Several GPUs in one machine. Change the count with --num_processes.
#   accelerate launch --config_file examples/accelerate/multi_gpu.yaml examples/train_adaptive_scale.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
