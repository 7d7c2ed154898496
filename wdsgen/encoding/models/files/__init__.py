"""Single files of weights, as ComfyUI has them: split .safetensors files, whole checkpoints and GGUF."""
