# For --rows: `demo` with a small transformer in place of its U-Net.
dit: {net.name: dit, net.width: 64, net.blocks: 2}
