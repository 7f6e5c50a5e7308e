"""Model families. They only build graphs: no device, tensor type or buffer appears here."""

from prism.architectures.decoder import MAX_CONTEXT, Decoder, build_decoder

__all__ = ["MAX_CONTEXT", "Decoder", "build_decoder"]
