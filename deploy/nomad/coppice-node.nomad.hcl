# Coppice's node, gateway and snapshotter, on every host that is for sandboxes.
# docs/nomad.md says how to run it.

variable "programs" {
  description = "Where Coppice is installed on every host. Another directory is an upgrade."
  default     = "/usr/local/lib/coppice"
}

variable "data_dir" {
  description = "Holds the node's certificates and volume. It must not change while the host has sessions."
  default     = "/var/lib/coppice"
}

variable "volume_size" {
  description = "The size of the volume's file, such as 500GiB. The default is 80% of the free space."
  default     = ""
}

variable "settings" {
  description = "Settings that are no secret, by names such as node.pool_size."
  type        = map(string)
  default     = {}
}

variable "port" {
  description = "Where schedulers call a node. With 0, Nomad picks it."
  default     = 7422
}

variable "memory" {
  description = "Each service's limit, in MiB. Sandboxes are not part of it."
  type        = object({ snapshotter = number, gateway = number, node = number })
  default     = { snapshotter = 2048, gateway = 1024, node = 2048 }
}

variable "metrics_network" {
  description = "The clients' host_network on which each service offers its metrics, to anybody, as coppice-metrics."
  default     = ""
}

locals {
  metrics  = var.metrics_network != ""
  services = ["snapshotter", "gateway", "node"]
  settings = { for name, value in var.settings : "COPPICE__${upper(replace(name, ".", "__"))}" => value }
  host     = { COPPICE = "${var.programs}/coppice", COPPICE_DATA_DIR = var.data_dir }
}

job "coppice-node" {
  type = "system"

  constraint {
    attribute = "${meta.coppice_node}"
    value     = "true"
  }

  # The first node builds the base template.
  update {
    max_parallel      = 1
    healthy_deadline  = "15m"
    progress_deadline = "35m"
    auto_revert       = true
  }

  group "node" {
    restart {
      attempts = 60
      interval = "5m"
      delay    = "2s"
      mode     = "delay"
    }

    network {
      port "rpc" { static = var.port }

      dynamic "port" {
        for_each = local.metrics ? local.services : []
        labels   = [port.value]
        content {
          host_network = var.metrics_network
        }
      }
    }

    service {
      name     = "coppice-node"
      provider = "nomad"
      port     = "rpc"

      check {
        type     = "tcp"
        interval = "5s"
        timeout  = "2s"
      }
    }

    dynamic "service" {
      for_each = local.metrics ? local.services : []
      content {
        name     = "coppice-metrics"
        provider = "nomad"
        port     = service.value
        tags     = [service.value]
      }
    }

    # Nomad stops the leader first, so the services are there to move the sessions away.
    task "host" {
      driver       = "raw_exec"
      leader       = true
      kill_signal  = "SIGTERM"
      kill_timeout = "30m"

      config {
        command = "bash"
        args    = concat(["secrets/task", "node"], var.volume_size == "" ? [] : ["--volume-size", var.volume_size])
      }

      identity {
        env = true
      }

      env = merge(local.settings, local.host, {
        COPPICE__FLEET__NODE_LISTEN = "$${NOMAD_ADDR_rpc}"
        NODE_ID                     = "$${node.unique.id}"
      })

      # A changed variable waits for `nomad job restart`, which takes one host at a time.
      dynamic "template" {
        for_each = {
          "task"        = file("task")
          "schedulers"  = format(file("addresses.tpl"), "coppice-fleet")
          "config.yaml" = "{{ with nomadVar `nomad/jobs/coppice-node/node/host` }}{{ .config }}{{ end }}"
          "token.env"   = "COPPICE_JOIN_TOKEN={{ with nomadVar `nomad/jobs/coppice-node` }}{{ .join_token }}{{ end }}"
        }
        content {
          destination          = "secrets/${template.key}"
          data                 = template.value
          env                  = template.key == "token.env"
          perms                = "600"
          change_mode          = "noop"
          error_on_missing_key = true

          wait {
            min = "100ms"
            max = "1s"
          }
        }
      }

      resources {
        memory = 512
      }
    }

    dynamic "task" {
      for_each = local.services
      labels   = [task.value]
      content {
        driver       = "raw_exec"
        kill_signal  = "SIGTERM"
        kill_timeout = "15s"

        config {
          command = "bash"
          args    = ["secrets/task", "run", task.value]
        }

        env = merge(local.host, { COPPICE__METRICS__LISTEN = local.metrics ? "$${NOMAD_ADDR_${task.value}}" : "" })

        template {
          destination = "secrets/task"
          data        = file("task")
        }

        resources {
          cpu    = 500
          memory = var.memory[task.value]
        }
      }
    }

    # "ready" fails until the node takes sandboxes, and an update goes no further until then.
    dynamic "task" {
      for_each = {
        ready   = { hook = "poststart", args = concat(["check"], local.services) }
        release = { hook = "poststop", args = ["release"] }
      }
      labels = [task.key]
      content {
        driver = "raw_exec"

        lifecycle {
          hook = task.value.hook
        }

        config {
          command = "bash"
          args    = concat(["secrets/task"], task.value.args)
        }

        env = local.host

        template {
          destination = "secrets/task"
          data        = file("task")
        }

        resources {
          memory = 256
        }
      }
    }
  }
}
