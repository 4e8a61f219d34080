# Lets a node's host ask whether Nomad still wants the job there, which is how it tells
# a drain from an update.
namespace "default" {
  capabilities = ["read-job"]
}
