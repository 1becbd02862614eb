"""Convolution in several equivalent forms, and the measured rules that choose among them.

Every function takes and returns ATen's axes: (batch, channel, *spatial) and (output, input, *spatial).
"""
