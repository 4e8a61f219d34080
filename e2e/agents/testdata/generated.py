import os
import sys

import grpc

sys.path.insert(0, sys.argv[1])
from coppice.v1 import process_pb2, process_pb2_grpc, session_pb2, session_pb2_grpc

channel = grpc.insecure_channel(os.environ["COPPICE_ADDR"])
key = [("authorization", "Bearer " + os.environ["COPPICE_API_KEY"])]
sessions, processes = session_pb2_grpc.SessionServiceStub(channel), process_pb2_grpc.ProcessServiceStub(channel)

box = sessions.CreateSession(session_pb2.CreateSessionRequest(), metadata=key).session.id
request = process_pb2.RunProcessRequest(session=box, command=process_pb2.Command(args=["echo", "hi"]))
assert b"".join(step.output.stdout for step in processes.RunProcess(request, metadata=key)) == b"hi\n"
sessions.DeleteSession(session_pb2.DeleteSessionRequest(session=box), metadata=key)
print("passed")
