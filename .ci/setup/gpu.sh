# NVIDIA's Python bindings without their libraries, each version in a folder of its own.
# tests/gpu/test_bindings.py holds Draftline's calls against them.
if [ "$(uname -sm)" = "Linux x86_64" ]; then
    for package in tensorrt-cu12-bindings==10.3.0 tensorrt-cu13-bindings==10.13.3.9.post1 \
        tensorrt-cu13-bindings==10.16.1.11 tensorrt-cu13-bindings==11.4.0.106 \
        cuda-bindings==12.8.0; do
        release="$(cut -d. -f1,2 <<<"${package#*==}")"
        python3 -m pip install --quiet --no-deps --no-compile --upgrade \
            --target ".venv-nvidia/${package%%-*}-$release" "$package"
    done
    python3 -m pip install --quiet --no-deps --no-compile --upgrade \
        --target .venv-nvidia/nvrtc-12 nvidia-cuda-nvrtc-cu12
fi
