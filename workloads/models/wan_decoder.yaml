# The 3x3x3 layers of Wan 2.1's causal video decoder, for four frames of 480x832, but for the
# three that change the number of channels.
# A layer is padded in height and width, and reads the last two frames of the chunk before.
defaults: {op: conv3d, layout: NDHWC, kernel: 3, padding: [0, 1, 1], bias: true}
workloads:
  - {name: decoder.middle, input: [1, 3, 60, 104, 384], out_channels: 384, count: 10}
  - {name: decoder.up1, input: [1, 4, 120, 208, 384], out_channels: 384, count: 5}
  - {name: decoder.up2, input: [1, 6, 240, 416, 192], out_channels: 192, count: 6}
  - {name: decoder.up3, input: [1, 6, 480, 832, 96], out_channels: 96, count: 6}
