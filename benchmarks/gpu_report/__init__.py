"""`make gpu-report`: the GPU section of docs/performance.md, from one unattended command."""
