# Puts the verifier on an AMD GPU:
#   RENDER_GID=$(stat -c %g /dev/kfd) docker compose -f deploy/compose.yaml -f deploy/compose.rocm.yaml up
services:
  verifier:
    build: {dockerfile: deploy/rocm.Dockerfile}
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:?set it to the group of /dev/kfd}"]
    shm_size: 8gb
