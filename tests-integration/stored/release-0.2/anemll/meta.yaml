model_info:
  name: model
  version: 0.3.4
  parameters:
    model_prefix: model
    context_length: 64
    batch_size: 64
    num_chunks: 1
    split_lm_head: 1
    lut_embeddings: 4
    lut_ffn: 4
    lut_lmhead: 4
    embeddings: model_embeddings_lut4.mlmodelc
    ffn: model_FFN_PF_lut4_chunk_01of01.mlmodelc
    lm_head: model_lm_head_lut4.mlmodelc
    prefill_dynamic_slice: true
