# Real interrupts and NAPI, between the guest's two virtio cards.
cards virtio_net
carries 0
