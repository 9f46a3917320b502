# Weight gradients for a GPU. docs/performance.md has the command.
defaults: {layout: NHWC, kernel: 3, padding: 1}
workloads:
  - &resnet_128 {name: float32.resnet_128, op: conv2d_backward_weight, input: [1, 28, 28, 128], out_channels: 128}
  - &resnet_64to128 {name: float32.resnet_64to128, op: conv2d_backward_weight, input: [8, 56, 56, 64], out_channels: 128, stride: 2}
  - &resnet_256 {name: float32.resnet_256, op: conv2d_backward_weight, input: [32, 14, 14, 256], out_channels: 256}
  - &r3d18_layer2 {name: float32.r3d18_layer2, op: conv3d_backward_weight, layout: NDHWC, input: [1, 8, 28, 28, 128], out_channels: 128}
  - &stem {name: float32.stem, op: conv2d_backward_weight, input: [8, 224, 224, 3], out_channels: 64, kernel: 7, padding: 3, stride: 2}
  - &depthwise {name: float32.depthwise, op: conv2d_backward_weight, input: [16, 28, 28, 192], out_channels: 192, groups: 192}
  - &pointwise_first {name: float32.pointwise_first, op: conv2d_backward_weight, layout: NCHW, input: [16, 256, 28, 28], out_channels: 128, kernel: 1, padding: 0}
  - {<<: *resnet_128, name: float16.resnet_128, dtype: float16}
  - {<<: *resnet_64to128, name: float16.resnet_64to128, dtype: float16}
  - {<<: *resnet_256, name: float16.resnet_256, dtype: float16}
  - {<<: *r3d18_layer2, name: float16.r3d18_layer2, dtype: float16}
  - {<<: *stem, name: float16.stem, dtype: float16}
  - {<<: *depthwise, name: float16.depthwise, dtype: float16}
  - {<<: *pointwise_first, name: float16.pointwise_first, dtype: float16}
