# PyTorch's wheels bring CUDA with them. Triton compiles its launchers with gcc.
FROM python:3.12-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir '/source[triton]'

RUN useradd --uid 1000 despina && install --directory --owner despina /cache
USER 1000
ENV HOME=/cache NUMBA_CACHE_DIR=/cache/numba NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH
VOLUME /cache
EXPOSE 8000 8001 8002
ENTRYPOINT ["despina"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
