"""Annotated photos: COCO, YOLO and VOC."""
