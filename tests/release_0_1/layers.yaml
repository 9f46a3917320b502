workloads:
  - {name: conv, op: conv2d, layout: NHWC, input: [1, 6, 6, 8], out_channels: 8, kernel: 3, padding: 1, bias: true, templates: [direct, winograd]}
  - {name: plain, op: conv1d, layout: NWC, input: [1, 8, 4], out_channels: 4, kernel: 3, templates: [generic]}
