import assert from 'node:assert/strict'
import { setTimeout as sleep } from 'node:timers/promises'
import { CommandExitError, FileNotFoundError, Sandbox, SandboxNotFoundError, TimeoutError, Volume } from 'e2b'

async function until(holds) {
  for (let i = 0; !(await holds()); i++) {
    assert.ok(i < 600, `never true: ${holds}`)
    await sleep(100)
  }
}

const metadata = { 'a b': 'c&d%' }
const box = await Sandbox.create({ metadata, envs: { A: 'from the sandbox' } })
const run = async (command, where = box) => (await where.commands.run(command)).stdout.trim()
assert.equal(await run('echo $A $USER $PWD $E2B_SANDBOX_ID'), `from the sandbox user /home/user ${box.sandboxId}`)
await assert.rejects(run('echo no >&2; exit 3'), (error) => error instanceof CommandExitError && error.exitCode === 3 && error.stderr === 'no\n')
await assert.rejects(box.commands.run('sleep 60', { timeoutMs: 500 }), TimeoutError)

const cat = await box.commands.run('cat', { background: true, stdin: true })
await box.commands.sendStdin(cat.pid, 'typed')
await box.commands.closeStdin(cat.pid)
assert.equal((await cat.wait()).stdout, 'typed')

let screen = ''
const terminal = await box.pty.create({ cols: 91, rows: 20, onData: (data) => { screen += Buffer.from(data) } })
await box.pty.sendInput(terminal.pid, Buffer.from('echo width=$(tput cols); exit\n'))
await terminal.wait()
assert.match(screen, /width=91/)

const changes = []
const watch = await box.files.watchDir('.', (change) => changes.push(`${change.type} ${change.name}`), { recursive: true })
await box.files.makeDir('dir')
await until(() => changes.includes('create dir'))
await box.files.write([{ path: 'dir/a "quoted" name', data: 'one' }, { path: '/tmp/b', data: 'two' }], { metadata: { colour: 'red' } })
await until(() => changes.includes('write dir/a "quoted" name'))
await watch.stop()
assert.deepEqual((await box.files.list('dir')).map((entry) => [entry.name, entry.size, entry.metadata]), [['a "quoted" name', 3, { colour: 'red' }]])
await assert.rejects(box.files.read('missing'), FileNotFoundError)

const signed = await box.downloadUrl('/tmp/b', { useSignatureExpiration: 60 })
assert.equal(await (await fetch(signed)).text(), 'two')
assert.equal((await fetch(signed.replace('tmp%2Fb', 'etc%2Fpasswd'))).status, 401)
const withoutToken = { 'E2b-Sandbox-Id': box.sandboxId, 'E2b-Sandbox-Port': '49983' }
assert.equal((await fetch(`${process.env.E2B_SANDBOX_URL}/files?path=/tmp/b`, { headers: withoutToken })).status, 401)
await assert.rejects(Sandbox.getInfo(box.sandboxId, { apiKey: `e2b_${'0'.repeat(40)}` }), { name: 'AuthenticationError' })

const sleeper = await box.commands.run('sleep 1000', { background: true, timeoutMs: 0 })
await sleeper.disconnect()
const pids = async (where) => (await where.commands.list()).map((process) => process.pid)
await until(async () => (await pids(box)).length === 1)
const [fork] = await box.fork({ timeoutMs: 120_000 })
assert.deepEqual(await pids(fork), [sleeper.pid])
await fork.setTimeout(1000)
await until(async () => !(await fork.isRunning()))
await assert.rejects(fork.getInfo(), SandboxNotFoundError)

const snapshot = await box.createSnapshot()
assert.equal(await box.pause(), true)
assert.deepEqual((await Sandbox.list({ query: { metadata } }).nextItems()).map((info) => [info.sandboxId, info.state]), [[box.sandboxId, 'paused']])
await Promise.all([box.connect({ timeoutMs: 3_600_000 }), box.connect({ timeoutMs: 60_000 })])
assert.ok((await box.getInfo()).endAt - Date.now() > 3_000_000)
assert.deepEqual(await pids(box), [sleeper.pid])
assert.ok((await box.getMetrics())[0].memUsed > 0)
await box.kill()

const again = await Sandbox.create(snapshot.snapshotId, { timeoutMs: 1000, lifecycle: { onTimeout: 'pause', autoResume: true } })
await until(async () => (await again.getInfo()).state === 'paused')
assert.equal(await run('cat /tmp/b', again), 'two')
await again.kill()
assert.equal(await Sandbox.deleteSnapshot(snapshot.snapshotId), true)
await assert.rejects(Volume.create('data'), /no volumes/)
console.log('passed')
