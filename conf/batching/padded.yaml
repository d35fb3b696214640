layout: padded
