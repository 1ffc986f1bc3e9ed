"""A worker beneath NVIDIA Dynamo's front end, which tokenises, routes and detokenises.

Importing its modules needs the extra `dynamo`.
"""
