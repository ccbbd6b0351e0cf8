# Start one service by name:  BUNDLE=$PWD/engines/smollm2 docker compose -f docker/compose.yaml up cpu
name: draftline

x-service: &service
  # In the container it listens on every address, so the check of names must be asked for.
  # A key does that check's work, and then any name will do.
  command: [&hosts "--allow-host=${ALLOW_HOST:-localhost}${DRAFTLINE_API_KEY:+,*}"]
  ports:
    - ${LISTEN:-127.0.0.1:8000}:8000
  environment:
    - DRAFTLINE_API_KEY
  volumes:
    - type: bind
      source: ${BUNDLE:?set BUNDLE to the absolute path of a bundle}
      target: /bundle
      read_only: true
    - engines:/var/cache/draftline
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 10m

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile

x-jetson: &jetson
  <<: *service
  runtime: nvidia
  # The GPU needs the host's render group too, whose number varies: getent group render
  group_add: ["${RENDER_GID:-video}"]
  environment:
    - DRAFTLINE_API_KEY
    - NVIDIA_VISIBLE_DEVICES=all
    - NVIDIA_DRIVER_CAPABILITIES=compute,utility

services:
  cpu:
    <<: *service
    profiles: [cpu]
    image: draftline:cpu
    build: *build

  # Draftline's own CUDA kernels, on a CPU bundle. NVRTC comes from pip, and the driver from the host.
  gpu:
    <<: *service
    profiles: [gpu]
    image: draftline:gpu
    command: [*hosts, --device, cuda]
    build:
      <<: *build
      args: {BACKEND: gpu}
    deploy: &one-gpu
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  jetpack6-gpu:
    <<: *jetson
    profiles: [jetpack6-gpu]
    image: draftline:jetpack6-gpu
    command: [*hosts, --device, cuda]
    build:
      <<: *build
      args: {BASE_IMAGE: "nvcr.io/nvidia/l4t-jetpack:r36.4.0", BACKEND: gpu}

  jetpack7-gpu:
    <<: *jetson
    profiles: [jetpack7-gpu]
    image: draftline:jetpack7-gpu
    command: [*hosts, --device, cuda]
    build:
      <<: *build
      args: {BASE_IMAGE: "docker.io/library/ubuntu:24.04", BACKEND: gpu-cu13}

  tensorrt:
    <<: *service
    profiles: [tensorrt]
    image: draftline:tensorrt
    build:
      <<: *build
      args: {BASE_IMAGE: "nvcr.io/nvidia/tensorrt:25.08-py3", BACKEND: tensorrt, CUDA_MAJOR: "13"}
    deploy: *one-gpu

  jetpack6:
    <<: *jetson
    profiles: [jetpack6]
    image: draftline:jetpack6
    build:
      <<: *build
      args: {BASE_IMAGE: "nvcr.io/nvidia/l4t-jetpack:r36.4.0", BACKEND: tensorrt, CUDA_MAJOR: "12"}

  jetpack7:
    <<: *jetson
    profiles: [jetpack7]
    image: draftline:jetpack7
    build:
      <<: *build
      args: {BASE_IMAGE: "nvcr.io/nvidia/tensorrt:25.08-py3", BACKEND: tensorrt, CUDA_MAJOR: "13"}

volumes:
  engines:
