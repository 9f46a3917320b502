# Layers whose sizes differ from call to call, for variable.py.
workloads:
  - {name: speech.k3, op: conv1d, layout: NWC, input: [1, 2000, 128], out_channels: 128, kernel: 3, padding: 1, bias: true, variable: [N, W]}
  - {name: speech.k7d3, op: conv1d, layout: NCW, input: [1, 64, 8000], out_channels: 64, kernel: 7, dilation: 3, padding: 9, bias: true, variable: [N, W]}
  - {name: speech.up, op: conv1d_transpose, layout: NWC, input: [1, 300, 256], out_channels: 128, kernel: 16, stride: 8, padding: 4, bias: true, variable: [N, W]}
  - {name: image.stem, op: conv2d, layout: NHWC, input: [1, 224, 224, 3], out_channels: 32, kernel: 3, stride: 2, padding: 1, bias: true, activation: relu, variable: [N, H, W]}
  - {name: image.3x3, op: conv2d, layout: NHWC, input: [1, 56, 56, 64], out_channels: 64, kernel: 3, padding: 1, bias: true, activation: relu, variable: [N, H, W]}
  - {name: image.1x1, op: conv2d, layout: NHWC, input: [1, 28, 28, 128], out_channels: 512, kernel: 1, bias: true, variable: [N, H, W]}
  - {name: image.depthwise, op: depthwise_conv2d, layout: NHWC, input: [1, 56, 56, 144], kernel: 3, padding: 1, bias: true, activation: relu6, variable: [N, H, W]}
  - {name: volume.3x3x3, op: conv3d, layout: NDHWC, input: [1, 24, 24, 24, 32], out_channels: 32, kernel: 3, padding: 1, bias: true, variable: [N, D, H, W]}
  - {name: rows.matmul, op: matmul, m: 200, n: 768, k: 192, bias: true, variable: [M]}
