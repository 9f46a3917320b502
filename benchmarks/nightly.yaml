# Small workloads of unlike kinds, for the history that dashboard_alarms.py records.
defaults: {layout: NHWC}
workloads:
  - {name: dense, op: conv2d, input: [1, 28, 28, 64], out_channels: 64, kernel: 3, padding: 1, templates: [direct]}
  - {name: pointwise, op: conv2d, input: [1, 28, 28, 128], out_channels: 128, kernel: 1}
  - {name: depthwise, op: conv2d, input: [1, 56, 56, 128], out_channels: 128, groups: 128, kernel: 3, padding: 1}
  - {name: matmul, op: matmul, m: 256, n: 256, k: 256}
  - {name: pool, op: max_pool2d, input: [1, 112, 112, 64], kernel: 3, stride: 2, padding: 1}
