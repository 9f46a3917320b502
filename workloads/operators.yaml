# One small, realistic workload for every operator. `tunecli ops NAME` lists an operator's keys.
workloads:
  # Convolutions
  - {name: conv1d, op: conv1d, layout: NCW, input: [1, 32, 200], out_channels: 32, kernel: 5, padding: same, bias: true}
  - {name: conv2d, op: conv2d, layout: NHWC, input: [1, 28, 28, 32], out_channels: 32, kernel: 3, padding: 1, bias: true, activation: relu}
  - {name: conv3d, op: conv3d, layout: NDHWC, input: [1, 4, 14, 14, 16], out_channels: 32, kernel: 3, padding: 1}
  - {name: conv1d_transpose, op: conv1d_transpose, layout: NCW, input: [1, 32, 50], out_channels: 16, kernel: 8, stride: 4, padding: 2}
  - {name: conv2d_transpose, op: conv2d_transpose, layout: NHWC, input: [1, 14, 14, 32], out_channels: 16, kernel: 4, stride: 2, padding: 1}
  - {name: conv3d_transpose, op: conv3d_transpose, layout: NDHWC, input: [1, 4, 8, 8, 32], out_channels: 16, kernel: 2, stride: 2}
  - {name: depthwise_conv2d, op: depthwise_conv2d, layout: NHWC, input: [1, 28, 28, 48], kernel: 3, padding: 1, activation: relu6}
  - {name: depthwise_conv3d, op: depthwise_conv3d, layout: NDHWC, input: [1, 4, 14, 14, 24], kernel: 3, padding: 1}
  - name: conv_chain
    op: conv_chain
    layout: NHWC
    input: [1, 14, 14, 24]
    residual: true
    layers:
      - {op: conv2d, out_channels: 96, kernel: 1, bias: true, activation: relu6}
      - {op: depthwise_conv2d, kernel: 3, padding: 1, bias: true, activation: relu6}
      - {op: conv2d, out_channels: 24, kernel: 1, bias: true}
  - {name: conv1d_backward_data, op: conv1d_backward_data, layout: NWC, input: [2, 100, 16], out_channels: 32, kernel: 5, padding: 2}
  - {name: conv2d_backward_data, op: conv2d_backward_data, layout: NHWC, input: [2, 14, 14, 16], out_channels: 32, kernel: 3, stride: 2, padding: 1}
  - {name: conv3d_backward_data, op: conv3d_backward_data, layout: NDHWC, input: [1, 4, 8, 8, 16], out_channels: 16, kernel: 3, padding: 1}
  - {name: conv1d_backward_weight, op: conv1d_backward_weight, layout: NWC, input: [2, 100, 16], out_channels: 32, kernel: 5, padding: 2}
  - {name: conv2d_backward_weight, op: conv2d_backward_weight, layout: NHWC, input: [2, 14, 14, 16], out_channels: 32, kernel: 3, padding: 1}
  - {name: conv3d_backward_weight, op: conv3d_backward_weight, layout: NDHWC, input: [1, 4, 8, 8, 16], out_channels: 16, kernel: 3, padding: 1}
  - {name: matmul, op: matmul, m: 49, n: 128, k: 96, bias: true}

  # Sampling
  - {name: resize2d, op: resize2d, layout: NCHW, input: [1, 3, 60, 80], size: [112, 149], method: linear}
  - {name: resize3d, op: resize3d, layout: NDHWC, input: [1, 8, 8, 8, 8], scale: 2, method: linear}
  - {name: upsampling2d, op: upsampling2d, layout: NHWC, input: [1, 13, 13, 64], scale: 2}
  - {name: upsampling3d, op: upsampling3d, layout: NCDHW, input: [1, 4, 8, 12, 12], scale: [1, 2, 2], method: linear}
  - {name: crop_and_resize, op: crop_and_resize, layout: NHWC, input: [2, 19, 25, 32], boxes: 12, size: 14}
  - {name: grid_sample2d, op: grid_sample2d, layout: NCHW, input: [1, 16, 32, 48], padding_mode: border, align_corners: true}
  - {name: grid_sample3d, op: grid_sample3d, layout: NCDHW, input: [1, 1, 20, 24, 20]}
  - {name: roi_pool, op: roi_pool, layout: NCHW, input: [1, 32, 19, 25], boxes: 16, size: 7, spatial_scale: 0.0625}
  - {name: roi_align, op: roi_align, layout: NCHW, input: [2, 32, 25, 34], boxes: 16, size: 7, spatial_scale: 0.125, aligned: true}
  - {name: deformable_conv2d, op: deformable_conv2d, layout: NCHW, input: [1, 32, 14, 14], out_channels: 32, kernel: 3, padding: 1, mask: true, bias: true}

  # Normalisation and reductions
  - {name: instance_norm, op: instance_norm, layout: NDHWC, input: [1, 8, 8, 8, 32], epilogue: "leaky_relu(x, slope)"}
  - {name: group_norm, op: group_norm, layout: NCHW, input: [1, 32, 16, 16], groups: 8, epilogue: silu(x)}
  - {name: batch_norm, op: batch_norm, layout: NHWC, input: [1, 14, 14, 64], epilogue: relu(x + residual)}
  - {name: layer_norm, op: layer_norm, input: [1, 14, 14, 96], epsilon: 1.0e-6}
  - {name: rms_norm, op: rms_norm, input: [30, 256]}
  - {name: reduce, op: reduce, input: [4, 50, 96], axes: 1, method: sum}
  - {name: global_avg_pool, op: global_avg_pool, layout: NHWC, input: [1, 7, 7, 576]}
  - {name: global_max_pool, op: global_max_pool, layout: NCW, input: [2, 64, 100]}
  - {name: softmax, op: softmax, input: [8, 1000]}

  # Elementwise, data movement and vision
  - {name: elementwise, op: elementwise, inputs: [[1, 14, 14, 96], [1, 1, 1, 96]], expression: x0 * hardsigmoid(x1)}
  - {name: concat, op: concat, inputs: [[1, 28, 28, 32], [1, 28, 28, 24]], axis: -1}
  - {name: slice, op: slice, input: [1, 48, 200], start: [0, 24, -1], step: [1, 1, -2]}
  - {name: transpose, op: transpose, input: [1, 3, 64, 64], order: [0, 2, 3, 1]}
  - {name: pad, op: pad, input: [1, 3, 64, 64], padding: [0, 0, 3, 3], mode: reflect}
  - {name: dilate, op: dilate, input: [1, 14, 14, 32], stride: [1, 2, 2, 1]}
  - {name: strided_set, op: strided_set, input: [8, 32, 64], begin: [0, 4, -1], end: [8, 28, 0], step: [1, 2, -2]}
  - {name: prelu, op: prelu, layout: NCHW, input: [1, 32, 28, 28], per_channel: true}
  - {name: relu_backward, op: relu_backward, input: [2, 32, 28, 28]}
  - {name: sinc, op: sinc, input: [80, 251]}
  - {name: sinc_backward, op: sinc_backward, input: [80, 251], accumulate: true}
  - {name: round, op: round, input: [1, 48, 16, 24]}
  - {name: quantize, op: quantize, layout: NHWC, input: [1, 28, 28, 32], per_channel: true, out_dtype: int8}
  - {name: box_blur, op: box_blur, layout: NHWC, input: [1, 60, 80, 3], kernel: 5}
  - {name: gaussian_map, op: gaussian_map, points: 40, size: [48, 64]}
  - {name: avg_pool1d, op: avg_pool1d, layout: NCW, input: [1, 8, 400], kernel: 4, stride: 2, padding: 2}
  - {name: avg_pool2d, op: avg_pool2d, layout: NHWC, input: [1, 17, 17, 32], kernel: 3, stride: 1, padding: 1, count_include_pad: false}
  - {name: avg_pool3d, op: avg_pool3d, layout: NDHWC, input: [1, 8, 8, 8, 16], kernel: 2}
  - {name: max_pool1d, op: max_pool1d, layout: NWC, input: [1, 200, 32], kernel: 3, return_indices: false}
  - {name: max_pool3d, op: max_pool3d, layout: NDHWC, input: [1, 8, 12, 12, 16], kernel: 2, return_indices: false}
  - {name: max_pool2d, op: max_pool2d, layout: NCHW, input: [1, 16, 56, 56], kernel: 3, stride: 2, padding: 1}
  - {name: max_pool2d_backward, op: max_pool2d_backward, layout: NHWC, input: [1, 28, 28, 32], kernel: 3, stride: 2, padding: 1}
  - {name: multibox_prior, op: multibox_prior, grid: [19, 19], sizes: [0.2, 0.272], ratios: [1, 2, 0.5, 3, 0.333]}
  - {name: multibox_decode, op: multibox_decode, input: [2, 1917, 4], clip: true}
