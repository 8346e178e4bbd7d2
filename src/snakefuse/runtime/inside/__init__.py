"""`accelerate(pipeline, example, inside=True)`.

survey    runs the pipeline once, and notes its modules' calls
choosing  takes the parts that pay
swaps     what stands in a taken method's place; `report` and `restore`
"""
